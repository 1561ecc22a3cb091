"""The REST API under /api/v1. Its serializers validate for the pages too."""
