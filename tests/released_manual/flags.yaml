# The flags of the first release's manual, each with a value to try. Never remove one.
# A key is the command to which each flag is added.
serve MODEL:
  # The engine's options.
  - --revision main --tokenizer NAME --dtype half --load-format dummy --seed 1 --max-model-len 8K
  - --pipeline-parallel-size 2 --tensor-parallel-size 2 --expert-parallel-size 2
  - --pp 2 --tp 2 --ep 2 --pp-layer-partition 22,21 --enable-expert-parallel
  - --device cpu --kernels sm70 --kernel-cache DIR --disable-custom-all-reduce --ray-address local --share-gpus
  - --rank-timeout 8 --step-timeout 300 --restart-timeout 120 --max-restarts 6
  - --show-progress --no-show-progress --worker-cls module:name
  - --max-num-seqs 8 --max-num-batched-tokens 8k --max-queued-requests 8 --max-logprobs -1
  - --enable-prefix-caching --no-enable-prefix-caching --enforce-eager
  - --speculative-config {} --force-single-token-verify --trace-rounds FILE
  - --gpu-memory-utilization 0.9 --kv-cache-memory-bytes 1G --num-gpu-blocks-override 64 --block-size 16
  - --kv-cache-dtype unquantized --prefix-checkpoint-bytes 1g --prefix-features off
  - --config serve.yaml --log-level debug
  # The server's own.
  - --port 0 --grpc-port 0 --metrics-port 9400 --host 127.0.0.1 --served-model-name NAME --drain-timeout 25
  - --api-key KEY --ssl-certfile FILE --ssl-keyfile FILE --ssl-ca-certs FILE --ssl-cert-reqs 2
  - --allowed-origins https://chat.example.com
  - --chat-template FILE --tool-call-parser hermes --reasoning-parser qwen3 --enable-auto-tool-choice
  # vLLM's spellings.
  - --spec-method ngram --spec-model NAME --spec-tokens 4 --speculative-config.method ngram --grpc --max_num_seqs 8
  - --async-scheduling --cpu-offload-gb 0 --data-parallel-size 1 --disable-log-requests --disable-log-stats
  - --disable-uvicorn-access-log --distributed-executor-backend ray --distributed-executor-backend mp
  - --enable-chunked-prefill --enable-prompt-tokens-details --generation-config auto --language-model-only
  - --no-enable-log-requests --no-enable-lora --runner generate --swap-space 0 --task generate
  - --tokenizer-mode auto --tokenizer-mode deepseek_v4 --trust-remote-code
serve:
  - --model MODEL
generate MODEL:
  - --prompt TEXT --input - --output FILE --resume --no-resume --config serve.yaml
  - --chat --thinking --no-thinking --reasoning-effort high
  - --chat-template FILE --tool-call-parser hermes --reasoning-parser qwen3
  - --max-tokens 8 --min-tokens 1 --ignore-eos --stop TEXT --seed 1
  - --temperature 0 --top-p 0.9 --top-k 20 --min-p 0.1
  - --repetition-penalty 1.1 --frequency-penalty 1 --presence-penalty 1
chat:
  - --address 127.0.0.1:50051 --api-key KEY --tls --ssl-ca-certs FILE --ssl-certfile FILE --ssl-keyfile FILE
  - --system TEXT --thinking --reasoning-effort high
  - --max-tokens 8 --temperature 0 --top-p 0.9 --top-k 20 --seed 1
status:
  - --address 127.0.0.1:50051 --api-key KEY --tls --ssl-ca-certs FILE --ssl-certfile FILE --ssl-keyfile FILE --json
cluster status:
  - --json
submit:
  - --no-wait --ray-address http://HOST:8265 --cwd DIR --env NAME=VALUE
doctor:
  - --kernels sm70 --kernel-cache DIR --compile sm_70 --out DIR
plan MODEL --gpus 8 --gpu v100-32gb:
  - --gpu-memory 32 --pp 2 --tp 4 --ep 2 --json FILE
  - --max-model-len 4096 --max-num-batched-tokens 2048 --config serve.yaml
gate MODEL:
  - --record FILE --golden FILE --enforce-eager --max-num-seqs 8 --speculative-config {} --config serve.yaml
bench MODEL:
  - --batch-sizes 1,64 --context-len 128 --output-len 256 --prefix-hit --transformers --json FILE
  - --force-single-token-verify --speculative-config {} --config serve.yaml
bench shard MODEL:
  - --rank 0 --batch-size 1 --context-len 4096,131072 --json FILE --kernels sm70
bench all:
  - --out DIR --page FILE --only dense,moe
bench frontend MODEL:
  - --streams 256 --output-len 1024 --repeats 5 --json FILE
bench limits MODEL:
  - --context 131072 --json FILE
bench serve:
  - --base-url http://127.0.0.1:8000 --host 127.0.0.1 --port 8000 --backend openai-chat --model NAME
  - --api-key KEY --ssl-ca-certs FILE --ssl-certfile FILE --ssl-keyfile FILE
  - --request-rate 1,2 --max-concurrency 1,4 --num-prompts 100 --num-warmups 1 --timeout 600
  - --input-len 1024 --output-len 128 --random-input-len 1024 --random-output-len 128
  - --random-range-ratio 0.5 --random-prefix-len 8 --dataset-path FILE --ignore-eos --no-ignore-eos
  - --temperature 0 --extra-body {} --seed 1 --json FILE --plot FILE --compare FILE --label NAME
