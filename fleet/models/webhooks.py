"""Webhooks, the alerts that they have been told of, and the messages that wait to be sent."""

from django.db import models


class WebhookEvent(models.TextChoices):
    ENDPOINT_DOWN = "endpoint_down", "An endpoint is down"
    DEPLOYMENT_FAILED = "deployment_failed", "A deployment has failed"
    THRASH = "thrash", "A cache is thrashing"
    LONG_QUEUE = "long_queue", "A queue is long"
    BUDGET_80 = "budget_80", "A budget is at 80%"
    BUDGET_100 = "budget_100", "A budget is spent"


class Webhook(models.Model):
    name = models.CharField(max_length=200, unique=True)
    url = models.CharField(max_length=300)  # as it is shown: without its path, which is the secret
    encrypted_url = models.TextField(blank=True, default="")  # empty: it came from an export
    events = models.JSONField(default=list)  # empty: all
    last_delivery = models.JSONField(null=True, blank=True)  # see `webhooks.delivery`
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    def wants(self, event: str) -> bool:
        return bool(self.encrypted_url) and (not self.events or event in self.events)


class Alert(models.Model):
    """A condition that was announced and has not ended. It is stored to outlast a restart."""

    event = models.CharField(max_length=32)
    subject = models.CharField(max_length=1000)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["event", "subject"], name="one_alert"),)

    def __str__(self) -> str:
        return f"{self.event} {self.subject}"


class WebhookMessage(models.Model):
    """It is deleted once it has been delivered, or given up."""

    webhook = models.ForeignKey(Webhook, models.CASCADE)
    event = models.CharField(max_length=32)
    text = models.TextField()
    tries = models.IntegerField(default=0)
    due_at = models.FloatField(default=0)  # Unix time

    def __str__(self) -> str:
        return f"{self.event} for {self.webhook_id}"
