apiVersion: v2
name: baton
description: Serves a large language model from routers, prefill workers and decode workers
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
