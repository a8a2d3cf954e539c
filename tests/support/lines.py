"""Waits on what a child process prints."""


def read_until(stream, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(stream.readline())
        assert lines[-1], f"{text!r} never came: {lines}"
    return "".join(lines)
