// Starts Swagger UI on the fleet's own schema, signed in as the user.

const root = document.querySelector("#reference");

const dark = matchMedia("(prefers-color-scheme: dark)");
const followScheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", followScheme);
followScheme();

// The page has its own heading, and its login stands in for a token.
const nothing = () => null;
const withoutChrome = () => ({
  components: { InfoContainer: nothing, AuthorizeBtnContainer: nothing, authorizeOperationBtn: nothing },
});

// A script has no login, so the curl line sends a token. Double quotes let the shell fill it in.
const curlWithToken = ({ fn: { requestSnippetGenerator_curl_bash: curl } }) => ({
  fn: {
    requestSnippetGenerator_curl_bash: (request) =>
      `${curl(request)} \\\n  -H "Authorization: Bearer $ACE_ADMIN_TOKEN"`,
  },
});

SwaggerUIBundle({
  domNode: root,
  url: root.dataset.schema,
  plugins: [withoutChrome, curlWithToken],
  requestSnippetsEnabled: true,
  requestSnippets: { languages: ["curl_bash"], generators: { curl_bash: { title: "curl" } } },
  defaultModelsExpandDepth: -1,
  syntaxHighlight: false,
  validatorUrl: null,
  showMutatedRequest: false, // the curl line is for scripts, which need no CSRF token
  requestInterceptor: (request) => {
    request.headers["X-CSRFToken"] = root.dataset.csrfToken;
    return request;
  },
});

// Swagger UI leaves its editor unnamed, and what scrolls out of the keyboard's reach.
new MutationObserver(() => {
  for (const editor of root.querySelectorAll("textarea")) editor.ariaLabel = "Request body";
  for (const code of root.querySelectorAll("pre")) code.tabIndex = 0;
}).observe(root, { childList: true, subtree: true });
