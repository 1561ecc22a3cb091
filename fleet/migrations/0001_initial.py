import django.contrib.auth.models
import django.contrib.auth.validators
import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import fleet.models.keys
import fleet.models.pins


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("auth", "0012_alter_user_first_name_max_length"),
    ]

    operations = [
        migrations.CreateModel(
            name="AuditEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField(db_index=True)),
                ("user", models.CharField(blank=True, max_length=150)),
                ("token", models.CharField(blank=True, max_length=200)),
                ("via", models.CharField(max_length=16)),
                ("action", models.CharField(max_length=16)),
                ("kind", models.CharField(max_length=32)),
                ("name", models.TextField()),
                ("before", models.JSONField(null=True)),
                ("after", models.JSONField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Destination",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                ("endpoints", models.JSONField(default=list)),
                ("engine", models.CharField(default="auto", max_length=32)),
                ("encrypted_api_key", models.TextField(blank=True, default="")),
                ("kv_capacity_tokens", models.PositiveBigIntegerField(blank=True, null=True)),
                ("allowed_fields", models.JSONField(default=list)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="DevKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("ref", models.CharField(default=fleet.models.keys.new_ref, max_length=200)),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("hint", models.CharField(max_length=16)),
                ("prefix_kv_cache", models.BooleanField(default=True)),
                ("radix_cache_attention", models.BooleanField(default=True)),
                ("models", models.JSONField(default=list)),
                ("rpm", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tpm", models.PositiveBigIntegerField(blank=True, null=True)),
                ("max_concurrent", models.PositiveBigIntegerField(blank=True, null=True)),
                ("expires_at", models.DateTimeField(blank=True, null=True)),
                ("revoked_at", models.DateTimeField(blank=True, null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Installation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("secret_fingerprint", models.CharField(max_length=64)),
                ("catalog_version", models.CharField(default="initial", max_length=32)),
            ],
        ),
        migrations.CreateModel(
            name="ModelAlias",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                ("made_by_up", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="PasswordAttempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("username_digest", models.CharField(max_length=64)),
                ("address", models.CharField(db_index=True, max_length=64)),
                ("at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Plan",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("trace", models.BinaryField()),
                ("block_tokens", models.PositiveIntegerField()),
                ("requests", models.PositiveIntegerField()),
                ("prompt_tokens", models.BigIntegerField()),
                ("distinct_tokens", models.BigIntegerField()),
                ("ceiling", models.FloatField()),
                ("cache_sizes", models.JSONField()),
                ("engine_counts", models.JSONField()),
                ("policy", models.CharField(max_length=16)),
                ("routing", models.CharField(max_length=16)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("done", "Done"),
                            ("failed", "Failed"),
                        ],
                        default="queued",
                        max_length=16,
                    ),
                ),
                ("detail", models.TextField(blank=True, default="")),
                ("progress", models.FloatField(default=0)),
                ("points", models.JSONField(default=list)),
                ("heard_at", models.DateTimeField(blank=True, null=True)),
            ],
        ),
        migrations.CreateModel(
            name="PrefillPace",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("endpoint", models.CharField(max_length=300, unique=True)),
                ("moments", models.JSONField()),
                ("updated_at", models.DateTimeField(auto_now=True)),
            ],
        ),
        migrations.CreateModel(
            name="Tenant",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
            ],
        ),
        migrations.CreateModel(
            name="UsageSettings",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("price_per_million_tokens", models.FloatField(blank=True, null=True)),
                ("currency", models.CharField(default="$", max_length=8)),
                ("kv_bytes_per_token", models.PositiveBigIntegerField(blank=True, null=True)),
                ("retention_days", models.PositiveIntegerField(default=30)),
            ],
            options={
                "verbose_name": "usage settings",
            },
        ),
        migrations.CreateModel(
            name="User",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("password", models.CharField(max_length=128, verbose_name="password")),
                (
                    "last_login",
                    models.DateTimeField(blank=True, null=True, verbose_name="last login"),
                ),
                (
                    "is_superuser",
                    models.BooleanField(
                        default=False,
                        help_text="Designates that this user has all permissions without explicitly assigning them.",
                        verbose_name="superuser status",
                    ),
                ),
                (
                    "username",
                    models.CharField(
                        error_messages={"unique": "A user with that username already exists."},
                        help_text="Required. 150 characters or fewer. Letters, digits and @/./+/-/_ only.",
                        max_length=150,
                        unique=True,
                        validators=[django.contrib.auth.validators.UnicodeUsernameValidator()],
                        verbose_name="username",
                    ),
                ),
                (
                    "first_name",
                    models.CharField(blank=True, max_length=150, verbose_name="first name"),
                ),
                (
                    "last_name",
                    models.CharField(blank=True, max_length=150, verbose_name="last name"),
                ),
                (
                    "email",
                    models.EmailField(blank=True, max_length=254, verbose_name="email address"),
                ),
                (
                    "is_staff",
                    models.BooleanField(
                        default=False,
                        help_text="Designates whether the user can log into this admin site.",
                        verbose_name="staff status",
                    ),
                ),
                (
                    "is_active",
                    models.BooleanField(
                        default=True,
                        help_text="Designates whether this user should be treated as active. Unselect this instead of deleting accounts.",
                        verbose_name="active",
                    ),
                ),
                (
                    "date_joined",
                    models.DateTimeField(
                        default=django.utils.timezone.now, verbose_name="date joined"
                    ),
                ),
                (
                    "role",
                    models.CharField(
                        choices=[("admin", "Admin"), ("read_only", "Read-only")],
                        default="read_only",
                        max_length=16,
                    ),
                ),
                (
                    "groups",
                    models.ManyToManyField(
                        blank=True,
                        help_text="The groups this user belongs to. A user will get all permissions granted to each of their groups.",
                        related_name="user_set",
                        related_query_name="user",
                        to="auth.group",
                        verbose_name="groups",
                    ),
                ),
                (
                    "user_permissions",
                    models.ManyToManyField(
                        blank=True,
                        help_text="Specific permissions for this user.",
                        related_name="user_set",
                        related_query_name="user",
                        to="auth.permission",
                        verbose_name="user permissions",
                    ),
                ),
            ],
            options={
                "verbose_name": "user",
                "verbose_name_plural": "users",
                "abstract": False,
            },
            managers=[
                ("objects", django.contrib.auth.models.UserManager()),
            ],
        ),
        migrations.CreateModel(
            name="ApiToken",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                (
                    "role",
                    models.CharField(
                        choices=[("admin", "Admin"), ("read_only", "Read-only")],
                        default="read_only",
                        max_length=16,
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("hint", models.CharField(blank=True, max_length=16)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="tokens",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Deployment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("model", models.CharField(max_length=1000)),
                ("replicas", models.PositiveIntegerField(default=1)),
                ("runtime", models.CharField(default="ace", max_length=32)),
                ("worker", models.CharField(blank=True, default="", max_length=200)),
                ("options", models.JSONField(default=dict)),
                ("placed_on", models.JSONField(default=list)),
                ("made_by_up", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "destination",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deployment",
                        to="fleet.destination",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Drain",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("url", models.CharField(max_length=2000, unique=True)),
                ("replica", models.CharField(blank=True, default="", max_length=220)),
                (
                    "deployment",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="fleet.deployment",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="MissTally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("dev_key", models.BigIntegerField()),
                ("hour", models.DateTimeField(db_index=True)),
                ("reason", models.CharField(max_length=20)),
                ("cause", models.CharField(max_length=20)),
                ("user_agent", models.CharField(blank=True, max_length=300)),
                ("requests", models.BigIntegerField(default=0)),
                ("lost_tokens", models.BigIntegerField(default=0)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("dev_key", "hour", "cause", "user_agent"), name="one_miss_tally"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Pin",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(blank=True, default="", max_length=200)),
                ("encrypted_prefix", models.TextField()),
                ("fingerprint", models.CharField(max_length=64)),
                ("message_count", models.PositiveIntegerField()),
                ("tool_count", models.PositiveIntegerField()),
                ("ttl_seconds", models.PositiveIntegerField(blank=True, null=True)),
                ("expires_at", models.DateTimeField(blank=True, null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "model_alias",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="pins",
                        to="fleet.modelalias",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="pins",
                        to="fleet.tenant",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="PinCopy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("endpoint", models.CharField(max_length=2000)),
                ("hold", models.CharField(default=fleet.models.pins.new_hold, max_length=32)),
                ("terms", models.CharField(blank=True, max_length=300)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("warming", "Warming"),
                            ("pinned", "Pinned"),
                            ("warm", "Warm"),
                            ("refused", "Refused"),
                            ("failed", "Failed"),
                        ],
                        default="warming",
                        max_length=16,
                    ),
                ),
                ("detail", models.TextField(blank=True, default="")),
                ("tokens", models.PositiveBigIntegerField(null=True)),
                ("due_at", models.FloatField(default=0.0, null=True)),
                (
                    "pin",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="copies",
                        to="fleet.pin",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RequestRecord",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("request_id", models.CharField(max_length=300, unique=True)),
                ("at", models.DateTimeField(db_index=True)),
                ("dev_key", models.BigIntegerField()),
                ("tenant", models.CharField(max_length=300)),
                ("api", models.CharField(max_length=300)),
                ("model", models.CharField(max_length=300)),
                ("model_alias", models.CharField(blank=True, max_length=300)),
                ("destination", models.CharField(blank=True, max_length=300)),
                ("endpoint", models.CharField(blank=True, max_length=300)),
                ("status", models.BigIntegerField()),
                ("stream", models.BooleanField()),
                ("prompt_tokens", models.BigIntegerField(null=True)),
                ("cached_tokens", models.BigIntegerField(null=True)),
                ("completion_tokens", models.BigIntegerField(null=True)),
                ("ttft_ms", models.FloatField(null=True)),
                ("duration_ms", models.FloatField(null=True)),
                ("user_agent", models.CharField(blank=True, max_length=300)),
                ("miss_reason", models.CharField(max_length=20, null=True)),
                ("miss_cause", models.CharField(blank=True, max_length=20)),
                ("lost_tokens", models.BigIntegerField(default=0)),
                ("diagnosis", models.JSONField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["dev_key", "at"], name="request_by_dev_key"),
                    models.Index(fields=["tenant", "at"], name="request_by_tenant"),
                    models.Index(fields=["model_alias", "at"], name="request_by_model_alias"),
                    models.Index(fields=["endpoint", "at"], name="request_by_endpoint"),
                    models.Index(fields=["status", "at"], name="request_by_status"),
                    models.Index(fields=["miss_reason", "at"], name="request_by_miss_reason"),
                    models.Index(
                        fields=["dev_key", "miss_reason", "at"], name="request_by_key_and_reason"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Rollup",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("step", models.IntegerField()),
                ("dimension", models.CharField(max_length=16)),
                ("start", models.BigIntegerField()),
                ("member", models.CharField(blank=True, max_length=300)),
                ("requests", models.BigIntegerField()),
                ("failed", models.BigIntegerField()),
                ("hits", models.BigIntegerField()),
                ("misses", models.BigIntegerField()),
                ("unreported", models.BigIntegerField()),
                ("prompt_tokens", models.BigIntegerField()),
                ("reported_tokens", models.BigIntegerField()),
                ("cached_tokens", models.BigIntegerField()),
                ("completion_tokens", models.BigIntegerField()),
                ("prefill_saved_ms", models.FloatField()),
                ("tree_samples", models.BigIntegerField()),
                ("shared_tokens", models.BigIntegerField()),
                ("times", models.BinaryField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("step", "dimension", "start", "member"), name="one_rollup_a_slot"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="RoutingRule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("upstream_model", models.CharField(blank=True, default="", max_length=500)),
                ("weight", models.PositiveIntegerField(default=1)),
                ("priority", models.IntegerField(default=0)),
                ("made_by_up", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "destination",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="rules",
                        to="fleet.destination",
                    ),
                ),
                (
                    "dev_key",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="rules",
                        to="fleet.devkey",
                    ),
                ),
                (
                    "model_alias",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="rules",
                        to="fleet.modelalias",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="rules",
                        to="fleet.tenant",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="devkey",
            name="tenant",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="keys", to="fleet.tenant"
            ),
        ),
    ]
