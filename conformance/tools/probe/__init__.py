"""The `probe` command, which judges a program that has no adapter by playing its peers.

Start reading at `session.py`. The modules share these terms:

- A *plain run* gives the program only correct input, to learn which rounds it does.
- A *script* is the record of those rounds.
- A *real world* is a plain run in which every rank is a copy of the program. probe sits between the
  ranks and forwards each frame.
- A *scene* is one test. It starts the program afresh, replays the script up to some round, and then
  does something special, such as splitting a frame.
- A scene's *control* takes the same steps without the special one.
- A *doubt* is a NoVerdictError: the program cannot pass, although it may be correct.
"""
