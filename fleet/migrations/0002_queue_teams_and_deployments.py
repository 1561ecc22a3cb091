from django.db import migrations, models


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
        migrations.AddField(
            model_name="devkey",
            name="priority",
            field=models.CharField(default="normal", max_length=16),
        ),
        migrations.AddField(
            model_name="routingrule",
            name="overflow_after_seconds",
            field=models.FloatField(blank=True, null=True),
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
    ]
