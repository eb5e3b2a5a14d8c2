# Serving commands as their sources give them, after `vllm serve` or the API server's module. Shell variables are
# filled in, and a folder on the author's disk keeps only its model's name. Commands that repeat one here are left out.
#
# `gpu` is what to plan for. A command that does not run has `refused`: what its one error must say.
- source: vllm-project/recipes@030367e, models/deepseek-ai/DeepSeek-V4-Flash.yaml
  gpu: --gpu h200-141gb --gpu-memory 268
  commands:
    - run: >-
        deepseek-ai/DeepSeek-V4-Flash --tensor-parallel-size 1 --pipeline-parallel-size 1 --kv-cache-dtype fp8
        --trust-remote-code --block-size 256 --gpu-memory-utilization 0.92
        --compilation-config '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}'
        --attention_config.use_fp4_indexer_cache True --tokenizer-mode deepseek_v4 --tool-call-parser deepseek_v4
        --enable-auto-tool-choice --reasoning-parser deepseek_v4 --max-cudagraph-capture-size 128
        --speculative-config '{"method":"mtp","num_speculative_tokens":3}'
    - run: >-
        deepseek-ai/DeepSeek-V4-Flash --host localhost --port 8001 --dtype auto --kv-cache-dtype fp8
        --tensor-parallel-size 4 --max-num-seqs 512 --max-num-batched-tokens 8192 --distributed-executor-backend mp
        --trust-remote-code --gpu-memory-utilization 0.9 --tokenizer-mode deepseek_v4 --reasoning-parser deepseek_v4
        --tool-call-parser deepseek_v4 --enable-auto-tool-choice
        --compilation-config '{"mode": 3, "cudagraph_mode": "FULL_DECODE_ONLY"}'
    - run: >-
        deepseek-ai/DeepSeek-V4-Flash --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --port 8000
        --data-parallel-size 4 --enable-expert-parallel --tokenizer-mode deepseek_v4 --reasoning-parser deepseek_v4
        --max-model-len auto --max-num-batched-tokens 16384 --max-num-seqs 8 --enforce-eager
        --no-disable-hybrid-kv-cache-manager --disable-uvicorn-access-log
        --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
      refused: ^--kv-transfer-config is not supported

- source: vllm-project/recipes@015a26c, models/Qwen/Qwen3.8-27B.yaml
  gpu: --gpu h100-80gb
  commands:
    - run: >-
        Inferact/Qwen3.8-27B-NVFP4 --tensor-parallel-size 1 --max-model-len 262144 --kv-cache-dtype fp8
        --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder
    - run: >-
        Qwen/Qwen3.8-27B-FP8 --tensor-parallel-size 4 --max-model-len 262144 --kv-cache-dtype fp8
        --reasoning-parser qwen3
    - run: >-
        unsloth/Qwen3.8-27B-NVFP4 --tensor-parallel-size 2 --max-model-len 262144 --kv-cache-dtype fp8
        --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder
    - run: >-
        Inferact/Qwen3.8-27B-NVFP4 --tensor-parallel-size 1 --max-model-len 32768 --kv-cache-dtype fp8 --enforce-eager
        --reasoning-parser qwen3

- source: vllm-project/recipes@02ebfc5, models/Qwen/Qwen3.6-27B.yaml
  gpu: --gpu h100-80gb
  commands:
    - run: Qwen/Qwen3.6-27B-FP8 --max-model-len 262144 --reasoning-parser qwen3
    - run: Qwen/Qwen3.6-27B --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3
    - run: >-
        Qwen/Qwen3.6-27B-FP8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'
        --reasoning-parser qwen3
    - run: Qwen/Qwen3.6-27B-FP8 --language-model-only --reasoning-parser qwen3 --enable-prefix-caching
    - run: >-
        nvidia/Qwen3.6-27B-NVFP4 --trust-remote-code --kv-cache-dtype fp8 --gpu-memory-utilization 0.5
        --max-model-len 262144 --max-num-seqs 8 --max-num-batched-tokens 8192 --enable-chunked-prefill
        --async-scheduling --enable-prefix-caching --speculative-config '{"method":"mtp","num_speculative_tokens":3}'
        --load-format fastsafetensors --reasoning-parser qwen3 --tool-call-parser qwen3_coder --enable-auto-tool-choice
    - run: >-
        nvidia/Qwen3.6-27B-NVFP4 --host 0.0.0.0 --port 8000 --trust-remote-code --kv-cache-dtype fp8
        --attention-backend flashinfer --gpu-memory-utilization 0.5 --max-model-len 262144 --max-num-seqs 10
        --max-num-batched-tokens 8192 --enable-chunked-prefill --async-scheduling --enable-prefix-caching
        --speculative-config '{"method":"mtp","num_speculative_tokens":3}' --load-format fastsafetensors
        --reasoning-parser qwen3 --tool-call-parser qwen3_coder --enable-auto-tool-choice --tensor-parallel-size 2
        --nnodes 2 --node-rank 0 --master-addr HEAD_IP --master-port 29501
      refused: ^4 options .*--nnodes .*--node-rank .*--master-addr .*--master-port .*launch cluster up
    - run: nvidia/Qwen3.6-27B-NVFP4 --max-model-len 262144 --reasoning-parser qwen3
    - run: >-
        Qwen/Qwen3.6-27B-FP8 --tensor-parallel-size 2 --max-model-len 1010000 --reasoning-parser qwen3
        --hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10],
        "rope_type": "yarn", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "factor": 4.0,
        "original_max_position_embeddings": 262144}}}'

- source: vllm-project/recipes@015a26c, models/Qwen/Qwen3-32B.yaml
  gpu: --gpu h100-80gb
  commands:
    - run: >-
        Qwen/Qwen3-32B --seed 42 --disable-log-requests --gpu-memory-utilization 0.98 --max-num-batched-tokens 2048
        --max-num-seqs 256 --tensor-parallel-size 4 --max-model-len 4096
    - run: >-
        Qwen/Qwen3-32B --host 0.0.0.0 --port 8000 --seed 42 --tensor-parallel-size 2 --data-parallel-size 1
        --max-model-len 9216 --max-num-batched-tokens 4096 --max-num-seqs 135 --gpu-memory-utilization 0.98
        --block-size 256 --kv-cache-dtype fp8 --no-enable-prefix-caching --async-scheduling
    - run: Qwen/Qwen3-32B --host 0.0.0.0 --port 8000 --tensor-parallel-size 2

- source: vllm-project/recipes@0aa0e99, models/Qwen/Qwen3-30B-A3B.yaml
  gpu: --gpu h200-141gb
  commands:
    - run: Qwen/Qwen3-30B-A3B --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8

- source: vllm-project/recipes@4717cbd, models/Qwen/Qwen2.5-32B.yaml
  gpu: --gpu h100-80gb
  commands:
    - run: >-
        Qwen/Qwen2.5-32B --seed 42 --gpu-memory-utilization 0.98 --max-num-batched-tokens 2048 --max-num-seqs 128
        --tensor-parallel-size 4 --max-model-len 4096
    - run: Qwen/Qwen2.5-32B --host 0.0.0.0 --port 8000 --tensor-parallel-size 2

- source: vllm-project/recipes@0aa0e99, models/meta-llama/Llama-3.1-8B-Instruct.yaml
  gpu: --gpu l40s-48gb
  commands:
    - run: meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 1 --disable-log-requests
    - run: meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 1 --max-model-len 2048 --host 0.0.0.0 --port 8000
    - run: >-
        meta-llama/Llama-3.1-8B-Instruct --speculative-config
        '{"model":"RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3","method":"eagle3","num_speculative_tokens":3}'

- source: vllm-project/recipes@07a4163, Llama/Llama3.3-70B.md
  gpu: --gpu h200-141gb
  files:
    Llama3.3_Hopper.yaml: |
      kv-cache-dtype: fp8
      async-scheduling: true
      no-enable-prefix-caching: true
      max-num-batched-tokens: 8192
    Llama3.3_Blackwell.yaml: |
      kv-cache-dtype: fp8
      compilation-config: '{"pass_config":{"enable_fi_allreduce_fusion":true,"enable_attn_fusion":true,"enable_noop":true}}'
      async-scheduling: true
      no-enable-prefix-caching: true
      max-num-batched-tokens: 8192
  commands:
    - run: >-
        nvidia/Llama-3.3-70B-Instruct-FP8 --config Llama3.3_Hopper.yaml --tensor-parallel-size 1 --max-num-seqs 512
        --max-model-len 10240
    - run: >-
        nvidia/Llama-3.3-70B-Instruct-FP4 --config Llama3.3_Blackwell.yaml --tensor-parallel-size 1 --max-num-seqs 512
        --max-model-len 10240

- source: 1CatAI/1Cat-vLLM@04bb4b7, README.md
  gpu: --gpu v100-32gb
  commands:
    - run: >-
        --model Qwen3.5-27B-AWQ --served-model-name Qwen3.5-27B-AWQ --trust-remote-code --quantization awq
        --dtype float16 --tensor-parallel-size 4 --gpu-memory-utilization 0.88 --max-model-len 36000 --max-num-seqs 1
        --max-num-batched-tokens 16384 --skip-mm-profiling --reasoning-parser qwen3
        --default-chat-template-kwargs '{"enable_thinking": true}'
        --compilation-config '{"cudagraph_mode":"full_and_piecewise","cudagraph_capture_sizes":[1,2]}'
        --host 0.0.0.0 --port 8000

- source: 1CatAI/1Cat-vLLM@b711d53, scripts/serve_qwen38_27b_nvfp4_v100.sh
  gpu: --gpu v100-32gb
  commands:
    - run: >-
        Qwen3.8-27B-QUASAR-NVFP4 --host 127.0.0.1 --port 18301 --served-model-name quasar-27b-nvfp4-256k --dtype half
        --tensor-parallel-size 4 --attention-backend FLASH_ATTN_V100 --kv-cache-dtype fp8_e4m3 --max-model-len 262144
        --gpu-memory-utilization 0.8 --max-num-batched-tokens 8192 --max-num-seqs 4 --enable-prefix-caching
        --mamba-cache-mode align --block-size 2048 --mamba-block-size 8192
        --limit-mm-per-prompt '{"image":0,"video":0}' --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking":false}' --seed 0
        --speculative-config '{"method":"dflash","model":"Qwen3.8-27B-DFlash2",
        "revision":"dedf8df68adfb1afeaf7b7480c0a0243108177b4","num_speculative_tokens":7,"kv_cache_dtype":"auto",
        "attention_backend":"FLASH_ATTN_V100","draft_sample_method":"probabilistic","enforce_eager":false}'

- source: Peuqui/v100-skinny@f83cab3 and @cc3eb27, handover/2026-09-12/prod_fa2c/Qwen3.8-27B-NVFP4-*.launch.sh
  gpu: --gpu v100-32gb
  commands:
    - run: >-
        --model RadixArk/Qwen3.8-27B-NVFP4 --served-model-name Qwen3.8-27B-NVFP4-DFlash2-vllm --trust-remote-code
        --dtype float16 --disable-custom-all-reduce --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser qwen3 --enable-prompt-tokens-details --enable-prefix-caching --tensor-parallel-size 2
        --pipeline-parallel-size 1 --gpu-memory-utilization 0.98 --block-size 16 --max-model-len 262144
        --max-num-seqs 4 --max-num-batched-tokens 2048 --host 127.0.0.1 --port 8093 --language-model-only
        --speculative-config '{"method":"dflash","model":"maurienne-ai/Qwen3.8-27B-DFlash2-NVFP4-RTNcal",
        "num_speculative_tokens":7,"draft_sample_method":"greedy"}'
        --compilation-config '{"cudagraph_capture_sizes":[1,2,4,8]}'
    - run: >-
        --model RadixArk/Qwen3.8-27B-NVFP4 --served-model-name Qwen3.8-27B-NVFP4-vllm --trust-remote-code
        --dtype float16 --disable-custom-all-reduce --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser qwen3 --enable-prompt-tokens-details --enable-prefix-caching --tensor-parallel-size 2
        --pipeline-parallel-size 1 --gpu-memory-utilization 0.98 --block-size 16 --max-model-len 262144
        --max-num-seqs 4 --max-num-batched-tokens 2048 --host 127.0.0.1 --port 8093 --language-model-only
        --speculative-config '{"method":"mtp","num_speculative_tokens":3,"draft_sample_method":"greedy",
        "use_local_argmax_reduction":true,"attention_backend":"FLASH_ATTN"}'
        --compilation-config '{"cudagraph_capture_sizes":[1,2,4,8]}'

- source: Peuqui/v100-skinny@85eb692, handover/2026-09-12/prod/DeepSeek-V4-Flash-nvfp4-DSpark-vllm.launch.sh
  # Its author mixes GPUs of two sizes, and a plan has one kind.
  gpu: --gpu v100-32gb --gpu-memory 47
  commands:
    - run: >-
        --model DeepSeek-V4-Flash-nvfp4-DSpark --served-model-name DeepSeek-V4-Flash-nvfp4-DSpark-vllm
        --trust-remote-code --dtype half --kv-cache-dtype fp8 --disable-custom-all-reduce --enable-auto-tool-choice
        --tool-call-parser deepseek_v4 --reasoning-parser deepseek_v4 --enable-prompt-tokens-details
        --enable-prefix-caching --distributed-timeout-seconds 3600 --tensor-parallel-size 1 --pipeline-parallel-size 5
        --gpu-memory-utilization 0.95 --max-model-len 65536 --max-num-seqs 1 --max-num-batched-tokens 64
        --num-gpu-blocks-override 600 --host 127.0.0.1 --port 8093
        --speculative-config '{"method":"dspark","num_speculative_tokens":5}'
        --compilation-config '{"cudagraph_capture_sizes":[6],"max_cudagraph_capture_size":6}'

- source: vllm-project/recipes@f13e37b, models/Google/gemma-4-31B-it.yaml
  gpu: --gpu h100-80gb
  files:
    # vLLM's own template is not copied here.
    examples/tool_chat_template_gemma4.jinja: "{{ messages[0].content }}"
  commands:
    - run: google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 32768 --gpu-memory-utilization 0.90
    - run: >-
        google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 16384 --gpu-memory-utilization 0.90
        --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4
        --chat-template examples/tool_chat_template_gemma4.jinja --limit-mm-per-prompt '{"image": 4, "audio": 1}'
        --async-scheduling --host 0.0.0.0 --port 8000
    - run: google/gemma-4-26B-A4B-it --max-model-len 32768 --gpu-memory-utilization 0.90

- source: vllm-project/recipes@f758852, models/Google/gemma-4-26B-A4B-it.yaml
  gpu: --gpu h100-80gb
  commands:
    - run: >-
        google/gemma-4-26B-A4B-it --max-model-len 16384 --gpu-memory-utilization 0.90 --enable-auto-tool-choice
        --reasoning-parser gemma4 --tool-call-parser gemma4 --chat-template examples/tool_chat_template_gemma4.jinja
        --limit-mm-per-prompt image=4 --async-scheduling --host 0.0.0.0 --port 8000
    - run: >-
        google/gemma-4-26B-A4B-it --mm-processor-kwargs '{"max_soft_tokens": 560}'

- source: vllm-project/recipes@6e5dbcb, models/Qwen/Qwen3.5-35B-A3B.yaml
  gpu: --gpu h200-141gb
  commands:
    - run: Qwen/Qwen3.5-35B-A3B-FP8 --max-model-len 262144 --reasoning-parser qwen3
    - run: Qwen/Qwen3.5-35B-A3B --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3
    - run: >-
        Qwen/Qwen3.5-35B-A3B-FP8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'
        --reasoning-parser qwen3

- source: vllm-project/recipes@50c7923, models/Qwen/Qwen3-VL-30B-A3B-Instruct.yaml
  gpu: --gpu h200-141gb
  commands:
    - run: Qwen/Qwen3-VL-30B-A3B-Instruct

- source: vllm-project/recipes@1bafcf0, models/openai/gpt-oss-20b.yaml
  gpu: --gpu h100-80gb
  commands:
    - run: >-
        openai/gpt-oss-20b --kv-cache-dtype fp8 --no-enable-prefix-caching --max-cudagraph-capture-size 2048
        --max-num-batched-tokens 8192 --stream-interval 20
    - run: openai/gpt-oss-20b --tool-call-parser openai --enable-auto-tool-choice

- source: vllm-project/recipes@f9aebc8, models/mistralai/Ministral-3-14B-Instruct-2512.yaml
  gpu: --gpu h200-141gb
  commands:
    - run: >-
        mistralai/Ministral-3-14B-Instruct-2512 --tokenizer_mode mistral --config_format mistral --load_format mistral
        --enable-auto-tool-choice --tool-call-parser mistral

- source: vllm-project/recipes@70a3353, models/zai-org/GLM-4.5.yaml
  gpu: --gpu h200-141gb
  commands:
    - run: >-
        zai-org/GLM-4.5-FP8 --tensor-parallel-size 8 --tool-call-parser glm45 --reasoning-parser glm45
        --enable-auto-tool-choice
    - run: >-
        zai-org/GLM-4.5-FP8 --tensor-parallel-size 4 --speculative-config.method mtp
        --speculative-config.num_speculative_tokens 1 --tool-call-parser glm45 --reasoning-parser glm45
        --enable-auto-tool-choice
      refused: ^Glm4Moe\w+ has no draft head that is supported

- source: vllm-project/recipes@5b3d25f, models/MiniMaxAI/MiniMax-M2.yaml
  gpu: --gpu h200-141gb
  commands:
    - run: >-
        MiniMaxAI/MiniMax-M2 --tensor-parallel-size 4 --tool-call-parser minimax_m2 --reasoning-parser minimax_m2
        --compilation-config '{"mode":3,"pass_config":{"fuse_minimax_qk_norm":true}}' --enable-auto-tool-choice
        --trust-remote-code
    - run: >-
        MiniMaxAI/MiniMax-M2 --tensor-parallel-size 4 --enable-expert-parallel --tool-call-parser minimax_m2
        --reasoning-parser minimax_m2 --compilation-config '{"mode":3,"pass_config":{"fuse_minimax_qk_norm":true}}'
        --enable-auto-tool-choice
