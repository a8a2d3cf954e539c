"""Books a flight, a hotel and a car, and takes the bookings back when there is no car or the trip is called off.

surefoot crashtest --double -- python examples/trip.py [no-car | called-off | nested]
"""

import os
import sys
from urllib.request import urlopen

import surefoot

app = surefoot.App()


def tell_provider(action: str, what: str) -> None:
    print(action, what)
    if url := os.environ.get("SUREFOOT_PROVIDER_URL"):  # the mock provider of `surefoot crashtest`
        urlopen(f"{url}/{action}", what.encode()).close()


@app.effect
def book(what: str, is_available: bool = True) -> str:
    if not is_available:
        raise surefoot.NotApplied(f"There is no {what} left.")
    tell_provider("book", what)
    return f"booking of the {what}"


@book.undo
def cancel(booking: str, what: str, is_available: bool = True) -> None:
    tell_provider("cancel", what)


@app.workflow(undo=True)
def stay() -> None:
    book("hotel")
    book("car", is_available=False)


@app.workflow(undo=True)
def trip(story: str) -> None:
    book("flight")
    if story == "nested":
        return stay.run("stay-1")
    book("hotel")
    book("car", is_available=story != "no-car")
    app.get("trip-1").cancel()  # as a person might


if __name__ == "__main__":
    try:
        trip.run("trip-1", sys.argv[1] if sys.argv[1:] else "no-car")
    except (surefoot.NotApplied, surefoot.Cancelled, surefoot.Conflict) as error:  # Conflict: it was undone earlier
        print(error)
