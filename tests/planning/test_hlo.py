from tpu_models.planning import hlo

TEXT = """HloModule jit_forward

%body (p: bf16[9,256,128]) -> bf16[9,256,128] {
  ROOT %copy.9 = bf16[9,256,128]{2,0,1} copy(%p)
}

ENTRY %main (a: bf16[1024,1024], b: s8[2048,1024], x: bf16[4096,1024]) -> bf16[4096,1024] {
  %a = bf16[1024,1024]{1,0:T(8,128)(2,1)} parameter(0), metadata={op_name="weights[0]"}
  %b = s8[2048,1024]{1,0} parameter(1), metadata={op_name="weights[1]"}
  %x = bf16[4096,1024]{1,0} parameter(2), metadata={op_name="batch.features"}
  %two = bf16[] constant(2)
  %copy-start = (bf16[1024,1024]{1,0:S(1)}, bf16[1024,1024]{1,0}, u32[]) copy-start(%a)
  %copy-done = bf16[1024,1024]{1,0:S(1)} copy-done(%copy-start)
  %copy.1 = bf16[4096,1024]{0,1} copy(%x)
  %fusion.1 = bf16[4096,1024]{1,0} fusion(%copy.1, %copy-done), kind=kOutput, calls=%dot
  %bitcast = s8[2,1024,1024]{2,1,0} bitcast(%b)
  %fusion.2 = bf16[2,1024,1024]{2,1,0} fusion(%bitcast, %two), kind=kLoop, calls=%decode
  %all-gather = bf16[4096,1024]{1,0} all-gather(%a), channel_id=1
  %all-reduce-start = bf16[4096,1024]{1,0} all-reduce-start(%fusion.1), channel_id=2
  %all-reduce-done = bf16[4096,1024]{1,0} all-reduce-done(%all-reduce-start)
  %psum.1 = bf16[8,8]{1,0} all-reduce(%x), channel_id=2
  ROOT %gmm_v2-g_4.1 = bf16[8,8]{1,0} custom-call(%x, %b), custom_call_target="tpu_custom_call"
}
"""


def test_a_decoded_or_gathered_weight_is_a_copy_and_a_prefetched_one_is_not():
    assert hlo.weight_copies(TEXT) == [
        "fusion.2 = bf16[2,1024,1024] fusion",
        "all-gather = bf16[4096,1024] all-gather",
    ]


def test_kernels_collectives_and_copies_of_a_pool_are_found():
    assert hlo.kernels(TEXT) == {"gmm_v2": 1}
    assert hlo.collectives(TEXT) == {"all-gather": 1, "all-reduce": 2}
    assert hlo.copies_of(TEXT, {(9, 256, 128)}) == ["copy.9 = bf16[9,256,128] copy"]
    assert not hlo.copies_of(TEXT, {(8, 256, 128)})
