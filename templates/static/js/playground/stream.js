// Sends one turn to control, and yields the events of its reply.

export async function* streamTurn(url, csrfToken, turn, signal) {
  const headers = { "Content-Type": "application/json", "X-CSRFToken": csrfToken };
  const reply = await fetch(url, { method: "POST", headers, body: JSON.stringify(turn), signal });
  if (!reply.ok) {
    yield { type: "error", message: await refusal(reply) };
    return;
  }
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function refusal(reply) {
  if (reply.status === 401) return "You are signed out. Reload the page to sign in again.";
  const errors = await reply.json().catch(() => ({ detail: `Control answered ${reply.status}.` }));
  const [[field, cause]] = Object.entries(errors);
  return field === "detail" ? cause : `${field}: ${typeof cause[0] === "string" ? cause[0] : JSON.stringify(cause)}`;
}
