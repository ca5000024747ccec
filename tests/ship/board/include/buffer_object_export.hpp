// Debian omits this header, which <xir/buffer_object.hpp> includes.
#define VART_BUFFER_OBJECT_DLLSPEC
