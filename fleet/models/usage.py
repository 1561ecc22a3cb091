"""Usage summed over time, and what turns it into time and money."""

from django.db import models


class Rollup(models.Model):
    """The sums of one member of one dimension over one step of time: see `usage.totals.Totals`."""

    step = models.IntegerField()  # seconds
    dimension = models.CharField(max_length=16)
    start = models.BigIntegerField()  # Unix time, a multiple of the step
    member = models.CharField(max_length=300, blank=True)
    requests = models.BigIntegerField()
    failed = models.BigIntegerField()
    hits = models.BigIntegerField()
    misses = models.BigIntegerField()
    unreported = models.BigIntegerField()
    prompt_tokens = models.BigIntegerField()
    reported_tokens = models.BigIntegerField()
    cached_tokens = models.BigIntegerField()
    completion_tokens = models.BigIntegerField()
    cost = models.BigIntegerField(default=0)
    saved = models.BigIntegerField(default=0)
    prefill_saved_ms = models.FloatField()
    tree_samples = models.BigIntegerField()
    shared_tokens = models.BigIntegerField()
    times = models.BinaryField()

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=["step", "dimension", "start", "member"], name="one_rollup_a_slot"
            ),
        )

    def __str__(self) -> str:
        return f"{self.dimension} {self.member} at {self.start}"


class Spending(models.Model):
    """What one gateway process charged a key or a tenant on one day. Budgets are held against it.

    It is apart from the request log, so that a short retention does not renew a budget.
    """

    account = models.BigIntegerField()  # see `bus.spending.tenant_account`
    day = models.IntegerField(db_index=True)
    gateway = models.CharField(max_length=300)
    amount = models.BigIntegerField()  # in the units of `bus.money`

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=["account", "day", "gateway"], name="one_spending"),
        )

    def __str__(self) -> str:
        return f"{self.account} on day {self.day}"


class PrefillFit(models.Model):
    """The stored state of an endpoint's `PrefillCostModel`."""

    endpoint = models.CharField(max_length=300, unique=True)
    moments = models.JSONField()
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        db_table = "fleet_prefillpace"

    def __str__(self) -> str:
        return self.endpoint


class UsageSettings(models.Model):
    """One row, which is also the lock that writers of usage take."""

    price_per_million_tokens = models.FloatField(null=True, blank=True)
    currency = models.CharField(max_length=8, default="$")
    kv_bytes_per_token = models.PositiveBigIntegerField(null=True, blank=True)
    retention_days = models.PositiveIntegerField(default=30)
    hash_end_users = models.BooleanField(default=False)
    is_all_hashed = models.BooleanField(default=False)  # no name is left from before that

    class Meta:
        verbose_name = "usage settings"

    def __str__(self) -> str:
        return "usage settings"

    @classmethod
    def current(cls) -> "UsageSettings":
        return cls.objects.first() or cls(pk=1)

    @classmethod
    def locked(cls) -> "UsageSettings":
        """Locks and returns the row. Call it inside a transaction."""
        return cls.objects.select_for_update().get_or_create(pk=1)[0]
