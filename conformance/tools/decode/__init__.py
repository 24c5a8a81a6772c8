"""The `decode` command, which judges the traffic in a packet capture.

`session` reads the packets. `connections` reassembles each TCP connection, `conversation` decides
whether its client is a worker, and `port` puts each worker in a world. `streams` cuts the bytes
into frames, which `world` groups into rounds. The modules share these terms:

- A *burst* is what one side writes before the other side writes. In a round, it is one frame.
- A *finding* is a fault, or a warning if it is not certain.
- A *doubt* is a NoVerdictError: the capture cannot pass, although the programs may be correct.

A capture may have millions of packets, so the code that runs for each one is tuned for speed.
"""
