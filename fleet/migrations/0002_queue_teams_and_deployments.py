from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("fleet", "0001_initial")]

    operations = [
        migrations.AlterModelTable(name="PrefillPace", table="fleet_prefillpace"),
        migrations.RenameModel(old_name="PrefillPace", new_name="PrefillFit"),
    ]
