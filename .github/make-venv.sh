#!/usr/bin/env bash
# For action.yml: make-venv.sh PYTHON FOLDER makes a virtual environment, without pip.
#
# On Linux, setup-python's interpreter looks for libpython in the hosted runners' tool cache. In a
# container or on a self-hosted runner it is elsewhere, so it needs LD_LIBRARY_PATH. Only this Python
# may get that: an adapter that uses the job's Python would load the wrong library.
set -euo pipefail
python=$1 venv=$2
libraries=${python%/bin/*}/lib

if ! compgen -G "$libraries/libpython*.so*" > /dev/null; then
    exec "$python" -I -m venv --without-pip "$venv"
fi
LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$python" -I -m venv --without-pip "$venv"

# The script passes on its own name, so it is sys.executable, and Python's children use it too.
# With -p, bash does not read the job's BASH_ENV.
rm "$venv/bin/python"
cat > "$venv/bin/python" << END
#!$BASH -p
export TCPREDUCE_JOB_LIBRARIES=\${LD_LIBRARY_PATH-}
export LD_LIBRARY_PATH=$(printf %q "$libraries")\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}
exec -a "\$0" $(printf %q "$python") "\$@"
END
chmod +x "$venv/bin/python"

# The loader has read the variable by the time that Python runs this.
packages=$("$venv/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "import job_libraries" > "$packages/job_libraries.pth"
cat > "$packages/job_libraries.py" << END
import os

os.environ["LD_LIBRARY_PATH"] = os.environ.pop("TCPREDUCE_JOB_LIBRARIES", "")
if not os.environ["LD_LIBRARY_PATH"]:
    del os.environ["LD_LIBRARY_PATH"]
END
