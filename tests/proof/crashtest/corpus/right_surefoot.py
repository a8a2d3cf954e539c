"""A guarded effect, at a provider with no keys."""

import surefoot

app = surefoot.App()


@app.effect
def mail():
    from shop import send

    send("/mail")


mail.once("mail-order-7")
