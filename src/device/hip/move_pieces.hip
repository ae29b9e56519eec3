// Gathers pieces into a packed buffer, or scatters them from it. move_pieces.ptx is its CUDA twin.

typedef unsigned long long u64;

struct Entry {
  u64 address;
  unsigned offset;
  unsigned len;
};

struct alignas(16) Vector {
  u64 low, high;
};

// 32 neighbouring threads share an entry, and move it in the widest unit that both ends allow.
extern "C" __global__ void move_pieces(u64 table, u64 count, u64 packed, u64 gather) {
  const unsigned lanes = 32;
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned lane = thread % lanes;
  if (thread / lanes >= count) return;

  const Entry entry = ((const Entry*)table)[thread / lanes];
  const u64 to = gather ? packed + entry.offset : entry.address;
  const u64 from = gather ? entry.address : packed + entry.offset;

  unsigned done = 0;
  if ((to | from) % 16 == 0) {
    done = entry.len / 16 * 16;
    for (unsigned at = lane * 16; at < done; at += lanes * 16)
      *(Vector*)(to + at) = *(const Vector*)(from + at);
  } else if ((to | from) % 4 == 0) {
    done = entry.len / 4 * 4;
    for (unsigned at = lane * 4; at < done; at += lanes * 4)
      *(unsigned*)(to + at) = *(const unsigned*)(from + at);
  }
  for (unsigned at = done + lane; at < entry.len; at += lanes)
    *(unsigned char*)(to + at) = *(const unsigned char*)(from + at);
}
