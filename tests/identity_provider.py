"""oidc-provider-mock on a socket, with ways for a test to watch it and to change its replies."""

import os
import threading
from unittest import mock

import flask
import oidc_provider_mock
import requests
from authlib.oauth2 import OAuth2Request
from joserfc import jwt
from joserfc.jwk import RSAKey
from oidc_provider_mock._app import OpenIDCode
from werkzeug.serving import make_server

# Authlib 1.10 renamed four things that the mock's release 0.3.4 uses. All are of the server side.
OAuth2Request.redirect_uri = property(lambda request: request.payload.redirect_uri)
OAuth2Request.data = property(lambda request: request.payload.data)
OpenIDCode.get_client_claims = lambda code, client: {"iss": code.get_jwt_config(None)["iss"]}
OpenIDCode.resolve_client_private_key = lambda code, client: code.get_jwt_config(None)["key"]


class IdentityProvider:
    def __init__(self):
        app = oidc_provider_mock.app(require_nonce=True)
        app.after_request(self._alter)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        self._plain_http = mock.patch.dict(os.environ, AUTHLIB_INSECURE_TRANSPORT="1")
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.reset()

    def __enter__(self):
        self._plain_http.start()
        threading.Thread(target=self._server.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        self._plain_http.stop()

    def reset(self):
        self.id_token = {}  # claims to replace in each ID token; None leaves one out
        self.signing_key = None  # other than the published one
        self.replies = {}  # by path: a body and a status, in place of the real reply
        self.token_request = None

    @property
    def environment(self):
        return {
            "ACE_OIDC_ISSUER": self.url,
            "ACE_OIDC_CLIENT_ID": "fleet",
            "ACE_OIDC_CLIENT_SECRET": "a secret for tests",
            "ACE_OIDC_ADMIN_GROUPS": "platform, root",
            "ACE_OIDC_READ_ONLY_GROUPS": "finance",
        }

    def knows(self, subject, **claims):
        requests.put(f"{self.url}/users/{subject}", json=claims).raise_for_status()

    def authorize(self, url, subject):
        """Signs in at the provider's page, and returns where it sends the browser."""
        return requests.post(url, {"sub": subject}, allow_redirects=False).headers["Location"]

    def _alter(self, reply):
        if flask.request.path in self.replies:
            return flask.make_response(*self.replies[flask.request.path])
        if flask.request.path == "/oauth2/token" and reply.status_code == 200:
            self.token_request = flask.request.form.to_dict()
            own = RSAKey.import_key(flask.g.oidc_provider_mock_storage.jwk.as_dict(is_private=True))
            token = jwt.decode(reply.json["id_token"], own)
            claims = {n: v for n, v in (token.claims | self.id_token).items() if v is not None}
            signed = jwt.encode(token.header, claims, self.signing_key or own)
            return flask.jsonify(reply.json | {"id_token": signed})
        return reply
