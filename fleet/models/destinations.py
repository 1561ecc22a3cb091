"""Where requests can go: groups of endpoints, and the endpoints that are being drained."""

from django.db import models


class Destination(models.Model):
    name = models.CharField(max_length=200, unique=True)
    endpoints = models.JSONField(default=list)  # normalized URLs; none when hosted
    engine = models.CharField(max_length=32, default="auto")
    encrypted_api_key = models.TextField(blank=True, default="")
    encrypted_headers = models.TextField(blank=True, default="")
    encrypted_queries = models.TextField(blank=True, default="")  # see `endpoints.url_secrets`
    kv_capacity_tokens = models.PositiveBigIntegerField(null=True, blank=True)
    allowed_fields = models.JSONField(default=list)
    max_in_flight = models.PositiveBigIntegerField(null=True, blank=True)  # null: learned
    max_queue_seconds = models.FloatField(default=240)
    media_urls = models.CharField(max_length=16, default="none")
    tenant_mark = models.CharField(max_length=16, default="auto")
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    @property
    def hosted(self) -> bool:
        """Whether its endpoints are the engines of a deployment."""
        return hasattr(self, "deployment")

    @property
    def aliases(self) -> list[str]:
        """The aliases that are routed to this destination."""
        return sorted({rule.model_alias.name for rule in self.rules.all()})

    @property
    def has_api_key(self) -> bool:
        return bool(self.encrypted_api_key)

    @property
    def has_headers(self) -> bool:
        return bool(self.encrypted_headers)


class Drain(models.Model):
    """An endpoint that finishes its requests and is given no new one."""

    url = models.CharField(max_length=2000, unique=True)
    # A replica's URL may be reused by another engine, so its drain is deleted with it.
    deployment = models.ForeignKey("Deployment", models.CASCADE, null=True, blank=True)
    replica = models.CharField(max_length=220, blank=True, default="")

    def __str__(self) -> str:
        return self.url
