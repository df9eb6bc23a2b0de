# The backend of an export that names none.
DEFAULT = "vulkan"
# The backend to recommend for heavy work that the others leave on the CPU.
FOR_CPU = "xnnpack"
