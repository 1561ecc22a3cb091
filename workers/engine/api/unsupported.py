"""Fields of OpenAI and of other engines that would change a reply, but are not built here."""

# Each with the values at which it does nothing, and so is accepted.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "web_search_options": (),
    # Constraints
    "allowed_token_ids": (),
    "bad_words": ([],),
    "ebnf": (),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "regex": (),
    "stop_regex": ([],),
    "structured_outputs": (),
    # Sampling
    "dry_multiplier": (0,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
    # The prompt, and the reply's text
    "add_special_tokens": (),
    "chat_template": (),
    "include_stop_str_in_output": (False,),
    "lora_path": (),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "separate_reasoning": (True,),
    "include_reasoning": (True,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
}
