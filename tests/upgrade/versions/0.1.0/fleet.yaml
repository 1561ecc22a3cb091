# ACE Fleet's configuration, without its secrets. Apply it with: ace-fleet apply FILE
version: 1

destinations:
  - name: outside
    endpoints:
      - http://127.0.0.1:54437
      - http://127.0.0.1:50779
    has_api_key: true

deployments:
  - name: hosted
    model: org/model
    worker: absent
    options:
      kv_tokens: 4096
      disk_kv_tokens: 8192
      quantization: int8
  - name: local
    model: org/tiny
    worker: local
    options:
      kv_tokens: 256
      disk_kv_tokens: 256
      dtype: float32

model_aliases:
  - name: default
  - name: claude-*
  - name: tiny

dev_keys:
  - name: first-key
    skills:
      prefix_kv_cache: true
      radix_cache_attention: true
  - name: Zoë's <key>
    tenant: acme
    skills:
      prefix_kv_cache: true
      radix_cache_attention: false
    models:
      - claude-*
    rpm: 600
    tpm: 1000000
    max_concurrent: 4
    expires_at: '2999-01-01T00:00:00Z'
  - name: chat-1798213978296603986
    tenant: chat
    skills:
      prefix_kv_cache: true
      radix_cache_attention: true

routing_rules:
  - model_alias: default
    destination: outside
    weight: 3
  - model_alias: claude-*
    destination: hosted
    dev_key: Zoë's <key>
  - model_alias: tiny
    destination: local

usage:
  price_per_million_tokens: 0.5
  currency: $
  kv_bytes_per_token: null
  retention_days: 30
