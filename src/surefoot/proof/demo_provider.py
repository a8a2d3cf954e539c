"""The demo's payment provider, as a process. It holds back its reply to the first refund, so that the kill lands there.

It prints its URL, and then a line once that refund is committed. It ends when its input closes.
"""

import sys
import threading

from surefoot.proof.provider import MockProvider, Moment, ProviderCall


def main(honours_keys: bool) -> None:
    committed, closing = threading.Event(), threading.Event()

    def hold_first_reply(moment: Moment, call: ProviderCall) -> bool:
        if (moment, call.path) != ("after apply", "/refunds") or committed.is_set():
            return False
        committed.set()
        print("committed", flush=True)
        return closing.wait()

    with MockProvider("dedupe" if honours_keys else "plain") as provider:
        provider.intercept = hold_first_reply
        print(provider.url, flush=True)
        sys.stdin.read()
        closing.set()


if __name__ == "__main__":
    main(sys.argv[1] == "keys")
