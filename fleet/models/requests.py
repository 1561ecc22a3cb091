"""The request log, the tally of its misses, and the observer's saved state: no prompt text."""

from django.db import models

_FILTERED = ("dev_key", "tenant", "model_alias", "endpoint", "status", "miss_reason")
_OFTEN_NULL = ("error_code", "replica", "end_user", "client_request_id")


class RequestRecord(models.Model):
    """Holds names, not foreign keys: a record outlives whatever it mentions."""

    request_id = models.CharField(max_length=300, unique=True)
    at = models.DateTimeField(db_index=True)
    dev_key = models.BigIntegerField()
    tenant = models.CharField(max_length=300)
    api = models.CharField(max_length=300)
    model = models.CharField(max_length=300)
    model_alias = models.CharField(max_length=300, blank=True)
    destination = models.CharField(max_length=300, blank=True)
    endpoint = models.CharField(max_length=300, blank=True)
    status = models.BigIntegerField()
    stream = models.BooleanField()
    prompt_tokens = models.BigIntegerField(null=True)
    cached_tokens = models.BigIntegerField(null=True)
    completion_tokens = models.BigIntegerField(null=True)
    ttft_ms = models.FloatField(null=True)
    duration_ms = models.FloatField(null=True)
    user_agent = models.CharField(max_length=300, blank=True)
    miss_reason = models.CharField(max_length=20, null=True)  # noqa: DJ001 - null is "no miss"
    miss_cause = models.CharField(max_length=20, blank=True)
    lost_tokens = models.BigIntegerField(default=0)
    diagnosis = models.JSONField(null=True)  # a bus.misses.Diagnosis
    count = models.BigIntegerField(default=1)  # more, if it also stands for like refusals
    queue_ms = models.FloatField(default=0)
    error_code = models.CharField(max_length=300, null=True)  # noqa: DJ001 - null is "served"
    replica = models.CharField(max_length=300, null=True)  # noqa: DJ001 - null is an outside engine
    error_detail = models.CharField(max_length=300, null=True)  # noqa: DJ001 - as `error_code`
    end_user = models.CharField(max_length=300, null=True)  # noqa: DJ001 - null is "not given"
    client_request_id = models.CharField(max_length=300, null=True)  # noqa: DJ001 - as `end_user`
    cost = models.BigIntegerField(null=True)  # as in bus.usage.UsageRecord
    saved = models.BigIntegerField(default=0)

    tenant_account = 0  # this and `gateway` are known only on the way to being stored
    gateway = ""

    class Meta:
        # One for each filter of the log, in the log's order.
        indexes = (
            *(models.Index(fields=[name, "at"], name=f"request_by_{name}") for name in _FILTERED),
            models.Index(fields=["dev_key", "miss_reason", "at"], name="request_by_key_and_reason"),
            *(
                models.Index(
                    fields=[name, "at"],
                    name=f"request_by_{name}",
                    condition=models.Q(**{f"{name}__isnull": False}),
                )
                for name in _OFTEN_NULL
            ),
        )

    def __str__(self) -> str:
        return self.request_id

    @property
    def endpoint_name(self) -> str:
        """A replica's name, since its URL may change at a restart. Otherwise the endpoint's URL."""
        return self.replica or self.endpoint

    @property
    def tokens_estimated(self) -> bool:
        """Whether the reply ended before the engine's counts, so that ours stand in for them."""
        return self.status != 200 and self.prompt_tokens is not None and self.cached_tokens is None


class MissTally(models.Model):
    """One hour's misses of one key, cause and client."""

    dev_key = models.BigIntegerField()
    hour = models.DateTimeField(db_index=True)
    reason = models.CharField(max_length=20)
    cause = models.CharField(max_length=20)
    user_agent = models.CharField(max_length=300, blank=True)
    requests = models.BigIntegerField(default=0)
    lost_tokens = models.BigIntegerField(default=0)

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=["dev_key", "hour", "cause", "user_agent"], name="one_miss_tally"
            ),
        )

    def __str__(self) -> str:
        return f"{self.cause} at {self.hour}"


class SavedState(models.Model):
    """One part of what the observer knows, kept for control's next start: hashes and counts."""

    name = models.CharField(max_length=40, unique=True)
    data = models.BinaryField()

    def __str__(self) -> str:
        return self.name
