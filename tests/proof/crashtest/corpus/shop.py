"""What the Python programs share. They start hundreds of times, so it speaks HTTP without importing a client."""

import os
import socket

os.chdir(os.environ["SUREFOOT_TRIAL_DIR"])
PARKED = 75


class ServerError(OSError):
    pass


def send(path, order="order-7", key=None, timeout=None):
    body = f'{{"order": "{order}"}}'
    headers = f"Content-Length: {len(body)}\r\n" + (f"Idempotency-Key: {key}\r\n" if key else "")
    with socket.socket() as line:
        line.settimeout(timeout)
        line.connect(("127.0.0.1", int(os.environ["SHOP_URL"].rpartition(":")[2])))
        line.sendall(f"POST {path} HTTP/1.0\r\n{headers}\r\n{body}".encode())
        reply = line.recv(4096)
    if not reply:
        raise ConnectionError
    if (status := int(reply.split()[1])) >= 500:
        raise ServerError(status)


def retried(call, errors=OSError):
    for _ in range(2):
        try:
            return call()
        except errors:
            pass
    return call()


def claim(name):
    """True for the one process that creates the file."""
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def serve(handle):
    """`handle(order, acknowledge)` is called on a thread for each webhook."""
    import threading

    def one(line):
        with line:
            if request := line.recv(4096):
                order = request.split()[1].decode().lstrip("/")
                handle(order, lambda: line.sendall(b"HTTP/1.0 202 Accepted\r\nContent-Length: 0\r\n\r\n"))

    with socket.create_server(("127.0.0.1", int(os.environ["PORT"]))) as listener:
        while True:
            threading.Thread(target=one, args=(listener.accept()[0],)).start()
