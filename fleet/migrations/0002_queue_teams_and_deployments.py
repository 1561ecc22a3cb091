from typing import Any

from django.db import migrations, models

import fleet.models.tenants


def relate_keys_to_aliases(apps: Any, schema_editor: Any) -> None:
    """Turns each entry of a key's `models` into a row. A name that no alias has stays as text."""
    database = schema_editor.connection.alias
    aliases = dict(
        apps.get_model("fleet", "ModelAlias").objects.using(database).values_list("name", "id")
    )
    keys = apps.get_model("fleet", "DevKey").objects.using(database)
    allowed = apps.get_model("fleet", "AllowedModel")
    allowed.objects.using(database).bulk_create(
        allowed(dev_key_id=key, alias_id=aliases.get(name), pattern="" if name in aliases else name)
        for key, names in keys.values_list("id", "models")
        for name in names
    )
    # PostgreSQL alters no table that has deferred checks pending.
    schema_editor.connection.check_constraints()


def note_replica_counts(apps: Any, schema_editor: Any) -> None:
    deployments = apps.get_model("fleet", "Deployment").objects.using(
        schema_editor.connection.alias
    )
    deployments.filter(replicas__gt=0).update(last_replicas=models.F("replicas"))
    schema_editor.connection.check_constraints()


def keep_tenant_salts(apps: Any, schema_editor: Any) -> None:
    """A tenant's salt came from its name. Its caches and stored responses depend on that salt."""
    tenants = apps.get_model("fleet", "Tenant").objects.using(schema_editor.connection.alias)
    tenants.update(namespace=models.F("name"))
    schema_editor.connection.check_constraints()


class Migration(migrations.Migration):
    dependencies = [("fleet", "0001_initial")]

    operations = [
        migrations.AlterModelTable(name="PrefillPace", table="fleet_prefillpace"),
        migrations.RenameModel(old_name="PrefillPace", new_name="PrefillFit"),
        migrations.AddField(
            model_name="destination",
            name="max_in_flight",
            field=models.PositiveBigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="destination",
            name="max_queue_seconds",
            field=models.FloatField(default=240),
        ),
        # A destination that exists already keeps its public media URLs.
        migrations.AddField(
            model_name="destination",
            name="media_urls",
            field=models.CharField(default="public", max_length=16),
        ),
        migrations.AlterField(
            model_name="destination",
            name="media_urls",
            field=models.CharField(default="none", max_length=16),
        ),
        migrations.AddField(
            model_name="destination",
            name="tenant_mark",
            field=models.CharField(default="auto", max_length=16),
        ),
        migrations.AddField(
            model_name="devkey",
            name="priority",
            field=models.CharField(default="normal", max_length=16),
        ),
        migrations.AddField(
            model_name="devkey",
            name="owner",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=models.SET_NULL,
                related_name="keys",
                to="fleet.user",
            ),
        ),
        migrations.AlterField(
            model_name="user",
            name="role",
            field=models.CharField(
                choices=[("admin", "Admin"), ("read_only", "Read-only"), ("member", "Member")],
                default="read_only",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="apitoken",
            name="role",
            field=models.CharField(
                choices=[("admin", "Admin"), ("read_only", "Read-only"), ("member", "Member")],
                default="read_only",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="user",
            name="tenants",
            field=models.ManyToManyField(related_name="members", to="fleet.tenant"),
        ),
        migrations.AddField(
            model_name="user",
            name="issuer",
            field=models.CharField(blank=True, default="", max_length=500),
        ),
        migrations.AddField(
            model_name="user",
            name="subject",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddConstraint(
            model_name="user",
            constraint=models.UniqueConstraint(
                condition=~models.Q(issuer=""), fields=("issuer", "subject"), name="one_identity"
            ),
        ),
        migrations.AddField(
            model_name="routingrule",
            name="overflow_after_seconds",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="plan",
            name="destination",
            field=models.CharField(blank=True, default="", max_length=200),
        ),
        migrations.AddField(
            model_name="plan",
            name="least_cache_tokens",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="plan",
            name="scenarios",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="plan",
            name="today",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="plan",
            name="today_hit_rate",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="plan",
            name="ttft_limit_seconds",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="count",
            field=models.BigIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="queue_ms",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="error_code",
            field=models.CharField(max_length=300, null=True),
        ),
        migrations.AddIndex(
            model_name="requestrecord",
            index=models.Index(
                condition=models.Q(("error_code__isnull", False)),
                fields=["error_code", "at"],
                name="request_by_error_code",
            ),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="replica",
            field=models.CharField(max_length=300, null=True),
        ),
        migrations.AddIndex(
            model_name="requestrecord",
            index=models.Index(
                condition=models.Q(("replica__isnull", False)),
                fields=["replica", "at"],
                name="request_by_replica",
            ),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="error_detail",
            field=models.CharField(max_length=300, null=True),
        ),
        migrations.AddField(
            model_name="devkey",
            name="budget",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="devkey",
            name="budget_period",
            field=models.CharField(default="month", max_length=8),
        ),
        migrations.AddField(
            model_name="tenant",
            name="budget",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="tenant",
            name="budget_period",
            field=models.CharField(default="month", max_length=8),
        ),
        migrations.AddField(
            model_name="tenant",
            name="rpm",
            field=models.PositiveBigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="tenant",
            name="tpm",
            field=models.PositiveBigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="tenant",
            name="groups",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AddField(
            model_name="tenant",
            name="max_priority",
            field=models.CharField(default="normal", max_length=16),
        ),
        migrations.AddField(
            model_name="tenant",
            name="namespace",
            field=models.CharField(default=fleet.models.tenants.new_namespace, max_length=200),
        ),
        migrations.RunPython(keep_tenant_salts),
        migrations.AddField(
            model_name="modelalias",
            name="input_price",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="modelalias",
            name="cached_price",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="modelalias",
            name="output_price",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="cost",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="saved",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="rollup",
            name="cost",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="rollup",
            name="saved",
            field=models.BigIntegerField(default=0),
        ),
        migrations.CreateModel(
            name="Spending",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("account", models.BigIntegerField()),
                ("day", models.IntegerField(db_index=True)),
                ("gateway", models.CharField(max_length=300)),
                ("amount", models.BigIntegerField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("account", "day", "gateway"), name="one_spending"
                    )
                ]
            },
        ),
        migrations.CreateModel(
            name="SavedState",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=40, unique=True)),
                ("data", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="AllowedModel",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "dev_key",
                    models.ForeignKey(
                        null=True,
                        on_delete=models.CASCADE,
                        related_name="allowed",
                        to="fleet.devkey",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        null=True,
                        on_delete=models.CASCADE,
                        related_name="allowed",
                        to="fleet.tenant",
                    ),
                ),
                (
                    "alias",
                    models.ForeignKey(
                        null=True,
                        on_delete=models.SET_NULL,
                        related_name="allowed",
                        to="fleet.modelalias",
                    ),
                ),
                (
                    "pattern",
                    models.CharField(blank=True, db_index=True, default="", max_length=200),
                ),
            ],
            options={"ordering": ("id",)},
        ),
        migrations.RunPython(relate_keys_to_aliases),
        migrations.RemoveField(model_name="devkey", name="models"),
        migrations.AddField(
            model_name="deployment",
            name="last_replicas",
            field=models.PositiveIntegerField(default=1),
        ),
        migrations.RunPython(note_replica_counts),
        migrations.CreateModel(
            name="Webhook",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                ("url", models.CharField(max_length=300)),
                ("encrypted_url", models.TextField(blank=True, default="")),
                ("events", models.JSONField(default=list)),
                ("last_delivery", models.JSONField(blank=True, null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("event", models.CharField(max_length=32)),
                ("subject", models.CharField(max_length=1000)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("event", "subject"), name="one_alert")
                ],
            },
        ),
        migrations.CreateModel(
            name="WebhookMessage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("event", models.CharField(max_length=32)),
                ("text", models.TextField()),
                ("tries", models.IntegerField(default=0)),
                ("due_at", models.FloatField(default=0)),
                (
                    "webhook",
                    models.ForeignKey(on_delete=models.CASCADE, to="fleet.webhook"),
                ),
            ],
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="client_request_id",
            field=models.CharField(max_length=300, null=True),
        ),
        migrations.AddField(
            model_name="requestrecord",
            name="end_user",
            field=models.CharField(max_length=300, null=True),
        ),
        migrations.AddField(
            model_name="usagesettings",
            name="hash_end_users",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="usagesettings",
            name="is_all_hashed",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="requestrecord",
            index=models.Index(
                condition=models.Q(("end_user__isnull", False)),
                fields=["end_user", "at"],
                name="request_by_end_user",
            ),
        ),
        migrations.AddIndex(
            model_name="requestrecord",
            index=models.Index(
                condition=models.Q(("client_request_id__isnull", False)),
                fields=["client_request_id", "at"],
                name="request_by_client_request_id",
            ),
        ),
        migrations.AddField(
            model_name="destination",
            name="encrypted_headers",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="destination",
            name="encrypted_queries",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="deployment",
            name="idle_seconds",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="deployment", name="resolved", field=models.JSONField(default=dict)
        ),
        migrations.AddField(
            model_name="deployment",
            name="encrypted_env",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="deployment", name="env_names", field=models.JSONField(default=list)
        ),
        migrations.CreateModel(
            name="Submission",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("at", models.DateTimeField(auto_now_add=True, db_index=True)),
                ("done", models.BooleanField(default=False)),
                ("location", models.TextField(blank=True, default="")),
                ("encrypted_page", models.TextField(blank=True, default="")),
                ("credential_digest", models.CharField(blank=True, default="", max_length=64)),
            ],
        ),
    ]
