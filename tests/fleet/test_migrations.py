from django.core.management import call_command
from django.db.migrations.executor import MigrationExecutor

from fleet.maintenance.backup import _opened
from fleet.models import Deployment, DevKey, ModelAlias


def test_the_migrations_describe_the_models(blank_database, capsys):
    call_command("makemigrations", check=True, dry_run=True)
    assert "No changes detected" in capsys.readouterr().out


def test_a_released_keys_models_become_relations_and_stay_whole(blank_database, tmp_path):
    given = [["zeta", "chat", "claude-*", "gpt-*", "caht"], [], ["chat"]]
    with _opened(tmp_path / "released.sqlite3") as database:
        released = MigrationExecutor(database).migrate([("fleet", "0001_initial")]).apps

        def create(model, /, **fields):
            return released.get_model("fleet", model).objects.using("copy").create(**fields)

        tenant = create("Tenant", name="acme")
        for name in ("chat", "claude-*"):
            create("ModelAlias", name=name)
        for number, names in enumerate(given):
            create("DevKey", name="k", digest=str(number), tenant=tenant, models=names)
        create("Deployment", destination=create("Destination", name="d"), model="m", replicas=3)
        call_command("migrate", database="copy", verbosity=0)

        keys = DevKey.objects.using("copy").order_by("id")
        assert [key.models for key in keys.all()] == given
        ModelAlias.objects.using("copy").filter(name="chat").update(name="talk")
        assert [key.models[:2] for key in keys.all()] == [["zeta", "talk"], [], ["talk"]]
        assert Deployment.objects.using("copy").get().last_replicas == 3
