"""What the control plane stores, one module for each subject."""

from fleet.models.allowed_models import AllowedModel
from fleet.models.audit import AuditEntry
from fleet.models.deployments import Deployment
from fleet.models.destinations import Destination, Drain
from fleet.models.installation import Installation
from fleet.models.keys import DevKey
from fleet.models.people import ApiToken, PasswordAttempt, Role, User
from fleet.models.pins import CopyState, Pin, PinCopy
from fleet.models.plans import Plan
from fleet.models.requests import MissTally, RequestRecord, SavedState
from fleet.models.routing import ModelAlias, RoutingRule
from fleet.models.submissions import Submission
from fleet.models.tenants import Tenant
from fleet.models.usage import PrefillFit, Rollup, Spending, UsageSettings
from fleet.models.webhooks import Alert, Webhook, WebhookEvent, WebhookMessage

__all__ = [
    "Alert",
    "AllowedModel",
    "ApiToken",
    "AuditEntry",
    "CopyState",
    "Deployment",
    "Destination",
    "DevKey",
    "Drain",
    "Installation",
    "MissTally",
    "ModelAlias",
    "PasswordAttempt",
    "Pin",
    "PinCopy",
    "Plan",
    "PrefillFit",
    "RequestRecord",
    "Role",
    "Rollup",
    "RoutingRule",
    "SavedState",
    "Spending",
    "Submission",
    "Tenant",
    "UsageSettings",
    "User",
    "Webhook",
    "WebhookEvent",
    "WebhookMessage",
]
