"""The pages of deployments: watch, read logs, scale, restart and stop."""

from dataclasses import dataclass, replace

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST
from kombu.exceptions import OperationalError as BrokerError

from bus.link import BusError
from bus.runtimes import AUTO, build_name, build_title
from fleet.catalog.publish import config_transaction
from fleet.deployments import actions
from fleet.deployments.options import non_default
from fleet.endpoints.status import Endpoint, Presence, Replica, endpoints, overall_state, replicas
from fleet.models import Deployment
from fleet.pages.deployment_form import REPLICAS, shown_options
from fleet.pages.editor import Routes, Unaccepted, announce, require_accepted
from fleet.pages.forms import Form
from fleet.pages.listing import page_of
from fleet.serializers.deployments import DeploymentSerializer
from fleet.serializers.warnings import listed

_DEPLOYMENTS = Deployment.objects.select_related("destination")
_WITH_ALIASES = _DEPLOYMENTS.prefetch_related("destination__rules__model_alias")


@dataclass(frozen=True)
class DeploymentRow:
    deployment: Deployment
    replicas: list[Replica]
    endpoints: list[Endpoint]  # the whole fleet's

    @property
    def state(self) -> str:
        """That of the replicas' processes. If all are ready, that of one which gets no requests."""
        state = overall_state(self.replicas)
        shown = (replica.state for replica in self.shown_replicas)
        return next((each for each in shown if each != state), state) if state == "ready" else state

    @property
    def shown_replicas(self) -> list[Replica]:
        """A ready replica to which gateways send nothing takes its endpoint's state."""
        unused = {e.url: e for e in self.endpoints if not e.routable and e.state != "checking"}
        return [
            replace(each, state=unused[each.url].state, detail=unused[each.url].detail)
            if each.state == "ready" and each.url in unused
            else each
            for each in self.replicas
        ]

    @property
    def ready(self) -> int:
        return sum(replica.state == "ready" for replica in self.shown_replicas)

    @property
    def runtime(self) -> str:
        runtime, options = self.deployment.resolved_runtime, self.deployment.given_options
        return (
            "Automatic"
            if runtime == AUTO
            else build_title(build_name(runtime, options.get("build")))
        )


def index(request: HttpRequest) -> HttpResponse:
    page, presence = page_of(request, _WITH_ALIASES.order_by("destination__name")), Presence.now()
    known = endpoints(presence)
    rows = [DeploymentRow(each, replicas(each, presence), known) for each in page]
    context = {"section": "deployments", "page": page, "rows": rows}
    return render(request, "deployments/index.html", context)


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    deployment, presence = get_object_or_404(_WITH_ALIASES, pk=pk), Presence.now()
    numbers = {str(number): number for number in range(deployment.replicas)}
    replica = numbers.get(request.GET.get("replica", ""), 0)
    try:
        lines = actions.log_lines(deployment, replica)
    except BusError:
        lines = ("Redis cannot be reached, so neither can the log.",)
    given = deployment.given_options
    options = deployment.resolved["options"] if deployment.is_resolved else given
    context = {
        "section": "deployments",
        "row": DeploymentRow(deployment, replicas(deployment, presence), endpoints(presence)),
        "options": shown_options(non_default(options, deployment.runtime), given),
        "replica": replica,
        "scale": Form([REPLICAS], {"replicas": deployment.replicas}),
        "engine": deployment.engine_name(replica),
        "log": "\n".join(lines),
    }
    return render(request, "deployments/detail.html", context)


@require_POST
def scale(request: HttpRequest, pk: int) -> HttpResponse:
    """Scale, Stop and Start. Scale is a form of one input, and may meet a conflict like any."""
    try:
        with config_transaction():
            deployment = get_object_or_404(_DEPLOYMENTS, pk=pk)
            form = Form([REPLICAS], {"replicas": deployment.replicas}, request.POST)
            change = form.payload(defaults=deployment)
            if "start" in request.POST:
                change = {"replicas": deployment.replicas or deployment.starting_replicas}
            serializer = DeploymentSerializer(deployment, change, partial=True)
            errors = form.errors() or ({} if serializer.is_valid() else serializer.errors)
            if not errors:
                _save_count(request, deployment, serializer)
    except Unaccepted as stop:
        context = {"section": "deployments", "target": deployment, "warnings": stop.warnings}
        return render(request, "deployments/stop.html", context)
    if errors:
        messages.error(request, f"Replicas: {errors['replicas'][0]}")
    elif not change:
        messages.info(request, f"Nothing was changed. The replica count is {deployment.replicas}.")
    elif count := deployment.replicas:
        announce(request, f"Scaling {deployment} to {count} replica{'s' * (count > 1)}.")
    else:
        announce(request, f"Stopping {deployment}. Its running requests finish first.")
    return redirect("deployments-detail", pk)


def _save_count(request: HttpRequest, deployment: Deployment, change: DeploymentSerializer) -> None:
    """Raises Unaccepted for a stop that affects a model, until its page has said so."""
    before, was_running = Routes(), deployment.replicas > 0
    change.save()
    aliases = deployment.destination.aliases
    if was_running and deployment.replicas == 0 and aliases:
        no_fallback = f"It will no longer be there as a fallback for {listed(aliases)}."
        require_accepted(request, before.differences(Routes()) or [no_fallback])


@require_POST
def restart(request: HttpRequest, pk: int) -> HttpResponse:
    deployment = get_object_or_404(_DEPLOYMENTS, pk=pk)
    try:
        if actions.restart(deployment):
            messages.success(request, f"Restarting {deployment}, one replica at a time.")
        else:
            messages.warning(request, f"No live worker runs {deployment}, so nothing restarts.")
    except (BusError, BrokerError):
        messages.error(request, "Redis cannot be reached. Try again once it is back.")
    return redirect("deployments-detail", pk)
