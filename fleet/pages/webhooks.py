"""The pages of webhooks."""

from datetime import datetime

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from fleet.models import Webhook, WebhookEvent
from fleet.pages.editor import Editor
from fleet.pages.forms import Form, Input
from fleet.pages.listing import page_of
from fleet.serializers.webhooks import WebhookSerializer
from fleet.webhooks.delivery import send_test


def index(request: HttpRequest) -> HttpResponse:
    page = page_of(request, Webhook.objects.order_by("name"))
    rows = [
        {
            "webhook": webhook,
            "events": [WebhookEvent(event).label for event in webhook.events],
            "sent_at": webhook.last_delivery
            and datetime.fromisoformat(webhook.last_delivery["at"]),
        }
        for webhook in page
    ]
    return render(
        request, "webhooks/index.html", {"section": "webhooks", "page": page, "rows": rows}
    )


@require_POST
def test(request: HttpRequest, pk: int) -> HttpResponse:
    webhook = get_object_or_404(Webhook, pk=pk)
    delivery = send_test(webhook)
    if delivery["delivered"]:
        messages.success(request, f"Sent a test to {webhook}.")
    else:
        messages.error(request, f"The test did not reach {webhook}. {delivery['detail']}")
    return redirect("webhooks")


class WebhookEditor(Editor):
    noun = "webhook"
    section = "webhooks"
    objects = Webhook.objects.all()
    serializer = WebhookSerializer
    in_catalog = False
    removal_effect = "Messages that still wait for it are dropped."

    def inputs(self, target: Webhook | None) -> list[Input]:
        kept = f"Left blank, it stays {target.url}." if target else "Stored encrypted, never shown."
        services = "An incoming webhook of Slack, Mattermost, Discord, Teams or Google Chat."
        events = {event.value: str(event.label) for event in WebhookEvent}
        return [
            Input(
                "url",
                "URL",
                f"{services} {kept}",
                "secret",
                required=not target,
                replaces="encrypted_url",
            ),
            Input("name", "Name", "Left blank, it is the URL's host name.", placeholder="on-call"),
            Input(
                "events",
                "Events",
                "With none ticked, it gets all.",
                "several",
                choices=events,
                takes_others=False,
            ),
        ]

    def payload(self, target: Webhook | None, form: Form) -> dict[str, object]:
        body = super().payload(target, form)
        return {name: value for name, value in body.items() if value or name != "url"}
