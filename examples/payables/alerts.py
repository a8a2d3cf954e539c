"""Tells a chat channel when a run needs a person, with a link to that run in the desk.

CHAT_WEBHOOK=https://… surefoot worker examples/payables/alerts.py
"""

import html
import json
import os
import urllib.request
from urllib.parse import urlencode

from agent import app

import surefoot


# A step, and not an effect: a message that is posted twice does less harm than one that is parked.
@app.step(retries=50)
def post(text: str, link: str) -> None:
    """In Slack's format. A reason may quote a model or a vendor, so it must not become a mention or a link."""
    message = {
        "text": html.escape(text, quote=False),  # for notifications
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": text[:3000], "emoji": False}},
            {"type": "section", "text": {"type": "mrkdwn", "text": f"<{html.escape(link)}|Open it in the desk>"}},
        ],
    }
    webhook = os.environ["CHAT_WEBHOOK"]  # a secret, so it is no argument: those are stored
    request = urllib.request.Request(webhook, json.dumps(message).encode(), {"Content-Type": "application/json"})
    urllib.request.urlopen(request, timeout=10).close()


@app.on("unknown", "blocked", "failed", "waiting")
@app.workflow
def page(update: surefoot.Update) -> None:
    link = f"http://127.0.0.1:7433/#/run?{urlencode({'id': update.run_id, 'tenant': update.tenant})}"  # your desk
    post(f"Run {update.run_id} of {update.workflow} is {update.kind}: {update.message}", link)
