"""The paths under /api/v1, each with or without a trailing slash."""

from django.urls import re_path
from drf_spectacular.views import SpectacularJSONAPIView
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.views import APIView

from fleet.api import (
    audit,
    cache,
    checks,
    configuration,
    deployments,
    endpoints,
    exports,
    keys,
    people,
    pins,
    plans,
    playground,
    requests,
    routing,
    tenants,
    usage,
    webhooks,
    workers,
)


class UnknownPath(APIView):
    schema = None

    def get(self, request: Request) -> Response:
        raise NotFound(f"Nothing is at {request.path}. Objects are addressed by their `id`.")

    post = put = patch = delete = get


router = SimpleRouter()
router.trailing_slash = "/?"
router.register("destinations", routing.DestinationViewSet)
router.register("endpoints", endpoints.EndpointViewSet, basename="endpoint")
router.register("model_aliases", routing.AliasViewSet)
router.register("routing_rules", routing.RuleViewSet)
router.register("tenants", tenants.TenantViewSet)
router.register("dev_keys", keys.DevKeyViewSet)
router.register("deployments", deployments.DeploymentViewSet)
router.register("cache/pins", pins.PinViewSet)
router.register("workers", workers.WorkerViewSet, basename="worker")
router.register("requests", requests.RequestViewSet)
router.register("plans", plans.PlanViewSet)
router.register("users", people.UserViewSet)
router.register("api_tokens", people.ApiTokenViewSet)
router.register("webhooks", webhooks.WebhookViewSet)
router.register("audit_log", audit.AuditViewSet)

app_name = "api"
urlpatterns = [
    *router.urls,
    re_path(r"^destinations/test/?$", checks.ConnectionTestView.as_view()),
    re_path(r"^routing_rules/preview/?$", checks.PreviewView.as_view()),
    re_path(r"^playground/chat/?$", playground.ChatView.as_view(), name="playground-chat"),
    re_path(r"^playground/samples/?$", playground.SamplesView.as_view()),
    re_path(r"^dev_key/skills/?$", keys.SkillsView.as_view()),
    re_path(r"^cache/tree/?$", cache.TreeView.as_view()),
    re_path(r"^cache/requests/?$", cache.NodeRequestsView.as_view()),
    re_path(r"^miss_causes/?$", requests.CausesView.as_view()),
    re_path(r"^cache/flush/?$", cache.FlushView.as_view()),
    re_path(r"^usage/?$", usage.UsageView.as_view()),
    re_path(r"^usage/breakdown/?$", usage.BreakdownView.as_view()),
    re_path(r"^usage/settings/?$", usage.UsageSettingsView.as_view()),
    re_path(r"^exports/usage\.csv/?$", exports.UsageExport.as_view(), name="usage-csv"),
    re_path(r"^exports/requests\.csv/?$", exports.RequestsExport.as_view(), name="requests-csv"),
    re_path(r"^exports/trace\.jsonl/?$", exports.TraceExport.as_view(), name="trace"),
    re_path(r"^configuration/?$", configuration.ConfigurationView.as_view()),
    re_path(r"^password/?$", people.PasswordView.as_view()),
    re_path(r"^openapi\.json/?$", SpectacularJSONAPIView.as_view(), name="schema"),
    re_path(r"", UnknownPath.as_view()),
]
