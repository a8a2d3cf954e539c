"""A server that a test plays by hand: it joins its stdio to the test's socket, and exits when that closes."""

import os
import socket
import sys
import threading

link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
link.sendall(b"%d\n" % os.getpid())


def pass_input():
    while data := os.read(0, 65536):
        link.sendall(data)
    link.shutdown(socket.SHUT_WR)


threading.Thread(target=pass_input, daemon=True).start()
while data := link.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
os._exit(3)
