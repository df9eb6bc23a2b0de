- op: mul.out
  type_alias:
    T0: [Float, Half]
  dim_order_alias:
    D0: [0, 1]
  kernels:
    - arg_meta:
        self: [T0, D0]
        other: [T0, D0]
        out: [T0, D0]
      kernel_name: example::mul_float_matrices_out
    - arg_meta: null
      kernel_name: example::mul_out

- op: neg.out
  kernels:
    - arg_meta: null
      kernel_name: example::neg_out

- func: example::scale.out(Tensor x, float factor, int[] offsets, Tensor? bias, *, Tensor(a!) out) -> Tensor(a!)
  kernels:
    - arg_meta:
        x: [Float, [0, 1]]
        out: [Float, [0, 1]]
      kernel_name: example::scale_out
