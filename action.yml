name: tcpreduce conformance
description: Judge a port of the tcpreduce all-reduce protocol, and put the result in the job summary.
branding:
  icon: check-circle
  color: green

inputs:
  adapter:
    description: The shell command that starts your adapter. Build it in an earlier step.
    required: true
  strict:
    description: Whether a broken should rule also fails the job (true or false).
    default: "false"
  known-failures:
    description: A file of cases that are expected to fail, relative to working-directory.
    default: ""
  interop-with:
    description: Names such as "reference go". Runs the interop matrix with them instead of the suite.
    default: ""
  working-directory:
    description: Where the suite and the adapter run.
    default: "."
  arguments:
    description: More flags for tcpreduce-conformance, quoted as in a shell. Nothing is expanded.
    default: ""
  python-version:
    description: The Python that runs the suite. The job's own Python stays as it is.
    default: "3.13"

outputs:
  verdict:
    description: pass, fail or error (no verdict).
    value: ${{ steps.publish.outputs.verdict }}
  reports:
    description: The folder that holds the four reports.
    value: ${{ steps.publish.outputs.reports }}
  json:
    description: The path of the JSON report.
    value: ${{ steps.publish.outputs.json }}
  junit:
    description: The path of the JUnit report.
    value: ${{ steps.publish.outputs.junit }}
  markdown:
    description: The path of the Markdown report.
    value: ${{ steps.publish.outputs.markdown }}
  html:
    description: The path of the HTML report.
    value: ${{ steps.publish.outputs.html }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: venv
      name: Make the suite's environment
      shell: bash
      env:
        TCPREDUCE_PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        # A new folder each time, so that a second use in one job never shows the first's reports.
        home=$(mktemp -d "$RUNNER_TEMP/tcpreduce.XXXXXX")
        echo "home=$home" >> "$GITHUB_OUTPUT"
        bash "$GITHUB_ACTION_PATH/.github/make-venv.sh" "$TCPREDUCE_PYTHON" "$home/venv"

    - id: install
      name: Install the suite
      shell: bash
      env:
        TCPREDUCE_HOME: ${{ steps.venv.outputs.home }}
      run: |
        python=$TCPREDUCE_HOME/venv/bin/python
        "$python" -I -m ensurepip > /dev/null
        "$python" -I -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"

    - id: judge
      name: Judge the adapter
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TCPREDUCE_HOME: ${{ steps.venv.outputs.home }}
        TCPREDUCE_ADAPTER: ${{ inputs.adapter }}
        TCPREDUCE_STRICT: ${{ inputs.strict }}
        TCPREDUCE_KNOWN_FAILURES: ${{ inputs.known-failures }}
        TCPREDUCE_INTEROP_WITH: ${{ inputs.interop-with }}
        TCPREDUCE_ARGUMENTS: ${{ inputs.arguments }}
      run: |
        refuse() { echo "::error::$1"; exit 2; }
        # The runner does not enforce `required`.
        [[ $TCPREDUCE_ADAPTER == *[![:space:]]* ]] || refuse "the input adapter is empty"

        # Quoted word by word, so that eval splits them and expands nothing.
        requote='import shlex, sys; print(shlex.join(shlex.split(" ".join(sys.argv[1:]))))'
        words=$("$TCPREDUCE_HOME/venv/bin/python" -I -c "$requote" \
          "$TCPREDUCE_INTEROP_WITH" "$TCPREDUCE_ARGUMENTS" 2> /dev/null) ||
          refuse "the input arguments or interop-with has an unclosed quote"
        eval "set -- $words"

        case $TCPREDUCE_STRICT in
          true) set -- "$@" --strict ;;
          false | "") ;;
          *) refuse "the input strict must be true or false" ;;
        esac
        if [[ $TCPREDUCE_KNOWN_FAILURES ]]; then
          set -- "$@" --known-failures="$TCPREDUCE_KNOWN_FAILURES"
        fi
        if [[ $TCPREDUCE_INTEROP_WITH ]]; then set -- interop "$@"; else set -- run "$@"; fi

        reports=$TCPREDUCE_HOME/reports
        mkdir "$reports"
        # With exec, the suite's status is the step's, and a cancelled job's signal reaches it.
        exec "$TCPREDUCE_HOME/venv/bin/tcpreduce-conformance" "$@" \
          --json "$reports/report.json" --junit "$reports/report.xml" \
          --markdown "$reports/report.md" --html "$reports/report.html" \
          -- sh -c "$TCPREDUCE_ADAPTER"

    - id: publish
      name: Publish the reports
      if: always()
      shell: bash
      env:
        TCPREDUCE_HOME: ${{ steps.venv.outputs.home }}
      run: |
        reports=$TCPREDUCE_HOME/reports
        if [[ ! -s $reports/report.json || ! -s $reports/report.md ]]; then
          echo "verdict=error" >> "$GITHUB_OUTPUT"
          printf '## ⛔ tcpreduce conformance: NO VERDICT\n\n%s\n' \
            "The suite wrote no report. The log of this step says why." >> "$GITHUB_STEP_SUMMARY"
          exit 2
        fi
        cat "$reports/report.md" >> "$GITHUB_STEP_SUMMARY"
        read_verdict='import json, sys; print(json.load(sys.stdin)["verdict"])'
        verdict=$("$TCPREDUCE_HOME/venv/bin/python" -I -c "$read_verdict" < "$reports/report.json")
        {
          echo "verdict=$verdict"
          echo "reports=$reports"
          echo "json=$reports/report.json"
          echo "junit=$reports/report.xml"
          echo "markdown=$reports/report.md"
          echo "html=$reports/report.html"
        } >> "$GITHUB_OUTPUT"
