apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
images:
  - name: foreknow
    newName: registry.example.com/foreknow # replace with your image repository
    newTag: 0.1.0
configMapGenerator:
  - name: foreknow
    literals: # any `foreknow serve` option, as its environment variable
      - FOREKNOW_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - FOREKNOW_DEADLINE_SECONDS=100
      - FOREKNOW_MAX_QUEUE=256
