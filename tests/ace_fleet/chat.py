"""Conversations through the official OpenAI client."""

import random

from openai import OpenAI

WORDS = "time year people way day man thing world life hand part child eye place work week"


def text(tokens, seed):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=tokens))


class Conversation:
    def __init__(self, url, key, system, model="default"):
        self.client = OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.model = model
        self.messages = [{"role": "system", "content": system}]

    def say(self, content, max_tokens=8):
        self.messages.append({"role": "user", "content": content})
        raw = self.client.chat.completions.with_raw_response.create(
            model=self.model, messages=self.messages, temperature=0, max_tokens=max_tokens
        )
        completion = raw.parse()
        self.endpoint = raw.headers["x-ace-endpoint"]
        self.request_id = raw.headers["x-request-id"]
        self.usage = completion.usage
        self.cached = completion.usage.prompt_tokens_details.cached_tokens
        self.reply = completion.choices[0].message.content
        self.messages.append({"role": "assistant", "content": self.reply})
        return self
