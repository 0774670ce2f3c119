apiVersion: v2
name: cloister
description: Attested model servers, their key service, and what keeps them fast
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
