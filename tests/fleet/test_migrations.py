from django.core.management import call_command


def test_the_migrations_describe_the_models(blank_database, capsys):
    call_command("makemigrations", check=True, dry_run=True)
    assert "No changes detected" in capsys.readouterr().out
