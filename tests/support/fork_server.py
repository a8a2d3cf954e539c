"""`fork_server.py SOCKET_FD MODULE...` imports the modules, and then forks for each command that it is sent."""

import _socket
import gc
import marshal
import os
import runpy
import struct
import sys

STREAMS = struct.Struct("3i")


def serve(requests):
    """Returns only in a command's process. That is forked twice, so that it is an orphan for the caller to adopt."""
    requests.send(b"!")
    with open(requests.fileno(), "rb", closefd=False) as orders:
        while attached := requests.recvmsg(1, _socket.CMSG_SPACE(STREAMS.size))[1]:
            streams, order = STREAMS.unpack(attached[0][2]), marshal.load(orders)
            if not (between := os.fork()):
                if not (pid := os.fork()):
                    requests.close()
                    return streams, *order
                requests.send(b"%d" % pid)
                os._exit(0)
            os.waitpid(between, 0)
            for each in streams:
                os.close(each)
            requests.send(b"\n")
    os._exit(0)


def run(streams, command, environment, folder):
    """What the interpreter does with `python SCRIPT` or `python -m MODULE`."""
    for number, each in enumerate(streams):
        os.dup2(each, number)
        os.close(each)
    os.read(0, 1)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv = command
    main = sys.modules["__main__"] = type(sys)("__main__")
    if command[1] == "-m":
        sys.path.insert(0, os.getcwd())
        sys.argv = ["-m", *command[3:]]
        runpy._run_module_as_main(command[2])
    else:
        main.__file__ = path = os.path.abspath(command[1])
        sys.path.insert(0, os.path.dirname(path))
        sys.argv = command[1:]
        with open(path, "rb") as source:
            code = compile(source.read(), path, "exec")
        exec(code, vars(main))


del sys.path[0]
gc.disable()
for module in sys.argv[2:]:
    __import__(module)
gc.freeze()  # or each fork would copy every page, when it first collects
gc.enable()
run(*serve(_socket.socket(fileno=int(sys.argv[1]))))
