"""Real processes, scripted peers and the oracle. Nothing here imports `tcpreduce`."""
