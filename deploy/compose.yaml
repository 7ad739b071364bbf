name: foreknow

# All ports are published on loopback only. Set FOREKNOW_API_KEY before publishing port 8000 on another address.
services:
  foreknow:
    build: ..
    ports:
      - 127.0.0.1:8000:8000
    environment:
      - FOREKNOW_WITHOUT_KEY=true # FOREKNOW_API_KEY is still enforced if it is set
      # Forwarded from the host environment, if set:
      - HF_TOKEN
      - FOREKNOW_API_KEY
      - FOREKNOW_ALLOWED_HOST
      - FOREKNOW_SHARE_PROMPT_CACHE
      - FOREKNOW_MODEL
      - FOREKNOW_THRESHOLD
      - FOREKNOW_MAX_ERROR
      - FOREKNOW_LOOKUP
      - FOREKNOW_LOOKUP_API_KEY
      - FOREKNOW_RERANKER
      - FOREKNOW_CONTACT
      - FOREKNOW_FALLBACK
      - FOREKNOW_FALLBACK_MODEL
      - FOREKNOW_FALLBACK_API_KEY
    volumes:
      - models:/models
    restart: unless-stopped
    stop_grace_period: 2m # lets in-flight requests finish

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    environment:
      # Anonymous read-only access, and no admin account with a guessable default password.
      - GF_AUTH_ANONYMOUS_ENABLED=true
      - GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION=true
      - GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH=/etc/grafana/dashboards/foreknow.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
