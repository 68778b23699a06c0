// The peers of the thread kernels: the same algorithms in CUB, and in CUDA C++ with no checks.
#include <cub/cub.cuh>

template <cub::WarpLoadAlgorithm LOAD, cub::WarpStoreAlgorithm STORE, int WIDTH>
__global__ void warp_copy(int* y, const int* __restrict__ x) {
  using Load = cub::WarpLoad<int, 4, LOAD, WIDTH>;
  using Store = cub::WarpStore<int, 4, STORE, WIDTH>;
  __shared__ typename Load::TempStorage loading[128 / WIDTH];
  __shared__ typename Store::TempStorage storing[128 / WIDTH];
  int group = threadIdx.x / WIDTH, start = blockIdx.x * 512 + group * WIDTH * 4, items[4];
  Load(loading[group]).Load(const_cast<int*>(x) + start, items);
  Store(storing[group]).Store(y + start, items);
}

__global__ void block_sum(float* y, const float* __restrict__ x) {
  using Load = cub::BlockLoad<float, 256, 8, cub::BLOCK_LOAD_VECTORIZE>;
  using Reduce = cub::BlockReduce<float, 256>;
  __shared__ typename Reduce::TempStorage reducing;
  float items[8];
  Load().Load(const_cast<float*>(x) + blockIdx.x * 2048, items);
  float total = Reduce(reducing).Sum(items);
  if (threadIdx.x == 0) y[blockIdx.x] = total;
}

__global__ void block_scan(float* y, const float* __restrict__ x) {
  using Load = cub::BlockLoad<float, 256, 8, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<float, 256, cub::BLOCK_SCAN_WARP_SCANS>;
  using Store = cub::BlockStore<float, 256, 8, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  __shared__ typename Load::TempStorage loading;
  __shared__ typename Scan::TempStorage scanning;
  __shared__ typename Store::TempStorage storing;
  float items[8];
  Load(loading).Load(x + blockIdx.x * 2048, items);
  Scan(scanning).InclusiveSum(items, items);
  Store(storing).Store(y + blockIdx.x * 2048, items);
}

__global__ void transpose(float* y, const float* __restrict__ x, int n) {
  __shared__ float stage[32][33];
  int tx = threadIdx.x, ty = threadIdx.y, top = blockIdx.y * 32, left = blockIdx.x * 32;
  for (int j = 0; j < 32; j += 8)
    if (left + ty + j < n && top + tx < n) stage[ty + j][tx] = x[(left + ty + j) * n + top + tx];
  __syncthreads();
  for (int j = 0; j < 32; j += 8)
    if (top + ty + j < n && left + tx < n) y[(top + ty + j) * n + left + tx] = stage[tx][ty + j];
}

__global__ void accelerate(float4* accelerations, const float4* __restrict__ bodies, int n) {
  __shared__ float4 nearby[256];
  int t = threadIdx.x, i = blockIdx.x * 256 + t;
  float4 own = i < n ? bodies[i] : float4{}, a{};
  for (int start = 0; start < n; start += 256) {
    nearby[t] = start + t < n ? bodies[start + t] : float4{};
    __syncthreads();
    for (int j = 0; j < 256; ++j) {
      float4 other = nearby[j];
      float dx = other.x - own.x, dy = other.y - own.y, dz = other.z - own.z;
      float inverse = rsqrtf(0.01f + dx * dx + dy * dy + dz * dz), pull = other.w * inverse * inverse * inverse;
      a.x += dx * pull, a.y += dy * pull, a.z += dz * pull;
    }
    __syncthreads();
  }
  if (i < n) accelerations[i] = a;
}

__global__ void histogram(unsigned* counts, const unsigned char* __restrict__ x, int n) {
  __shared__ unsigned local[256];
  local[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) atomicAdd(&local[x[i]], 1);
  __syncthreads();
  atomicAdd(&counts[threadIdx.x], local[threadIdx.x]);
}

// Each launcher takes the output, the input and a size, and uses the default stream.
#define LAUNCHER(name) extern "C" void run_##name(void* y, const void* x, int n)
#define WARP_COPY(name, NAME, WIDTH)                                                                      \
  LAUNCHER(name##_##WIDTH) {                                                                              \
    warp_copy<cub::WARP_LOAD_##NAME, cub::WARP_STORE_##NAME, WIDTH><<<n / 512, 128>>>((int*)y, (const int*)x); \
  }
#define WARP_COPIES(name, NAME) WARP_COPY(name, NAME, 8) WARP_COPY(name, NAME, 32)
WARP_COPIES(direct, DIRECT) WARP_COPIES(striped, STRIPED) WARP_COPIES(vectorize, VECTORIZE) WARP_COPIES(transpose, TRANSPOSE)

LAUNCHER(block_sum) { block_sum<<<n / 2048, 256>>>((float*)y, (const float*)x); }
LAUNCHER(block_scan) { block_scan<<<n / 2048, 256>>>((float*)y, (const float*)x); }
LAUNCHER(transpose) { transpose<<<dim3((n + 31) / 32, (n + 31) / 32), dim3(32, 8)>>>((float*)y, (const float*)x, n); }
LAUNCHER(accelerate) { accelerate<<<(n + 255) / 256, 256>>>((float4*)y, (const float4*)x, n); }
LAUNCHER(histogram) { histogram<<<1056, 256>>>((unsigned*)y, (const unsigned char*)x, n); }
LAUNCHER(sort) {
  static void* scratch;
  static size_t bytes;
  if (!scratch) {
    cub::DeviceRadixSort::SortKeys(nullptr, bytes, (const unsigned*)x, (unsigned*)y, n);
    cudaMalloc(&scratch, bytes);
  }
  cub::DeviceRadixSort::SortKeys(scratch, bytes, (const unsigned*)x, (unsigned*)y, n);
}
