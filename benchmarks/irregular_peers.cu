// The examples whose loops depend on data, line for line, with 32-bit indices and no checks.
struct __align__(16) Node { float low[3]; int left; float high[3]; int right; };

__device__ bool enters(const Node& node, const float* origin, const float* inverse, float limit) {
  float near = 0, far = limit;
  for (int axis = 0; axis < 3; ++axis) {
    float a = (node.low[axis] - origin[axis]) * inverse[axis], b = (node.high[axis] - origin[axis]) * inverse[axis];
    near = fmaxf(near, fminf(a, b)), far = fminf(far, fmaxf(a, b));
  }
  return near <= far;
}

__device__ float distance_to(float4 sphere, float4 origin, float4 direction) {
  float x = sphere.x - origin.x, y = sphere.y - origin.y, z = sphere.z - origin.z;
  float along = x * direction.x + y * direction.y + z * direction.z;
  x -= along * direction.x, y -= along * direction.y, z -= along * direction.z;
  float inside = sphere.w * sphere.w - (x * x + y * y + z * z);
  return inside >= 0 ? along - sqrtf(inside) : __int_as_float(0x7f800000);
}

__global__ void first_hits(float* distances, const Node* __restrict__ nodes, const float4* __restrict__ spheres,
                           const float4* __restrict__ origins, const float4* __restrict__ directions, int n) {
  int i = blockIdx.x * 128 + threadIdx.x;
  if (i >= n) return;
  float4 origin = origins[i], direction = directions[i];
  float from[3] = {origin.x, origin.y, origin.z}, inverse[3] = {1 / direction.x, 1 / direction.y, 1 / direction.z};
  int stack[32], top = 1;
  float nearest = __int_as_float(0x7f800000);
  stack[0] = 0;
  while (top > 0) {
    Node node = nodes[stack[--top]];
    if (!enters(node, from, inverse, nearest)) continue;
    if (node.left < 0) {
      float distance = distance_to(spheres[node.right], origin, direction);
      if (0 <= distance && distance < nearest) nearest = distance;
    } else {
      stack[top] = node.right, stack[top + 1] = node.left;
      top += 2;
    }
  }
  distances[i] = nearest;
}

__global__ void merge(int* merged, const int* __restrict__ a, const int* __restrict__ b, int na, int nb) {
  int before = (blockIdx.x * 256 + threadIdx.x) * 4, low = max(before - nb, 0), high = min(before, na);
  while (low < high) {
    int middle = (low + high) >> 1;
    if (a[middle] <= b[before - 1 - middle]) low = middle + 1;
    else high = middle;
  }
  int i = low, j = before - low;
  for (int k = before; k < min(before + 4, na + nb); ++k) {
    if (j >= nb || (i < na && a[i] <= b[j])) merged[k] = a[i++];
    else merged[k] = b[j++];
  }
}

__global__ void repel(float4* forces, const float4* __restrict__ points, const int* __restrict__ starts, int side, int n) {
  int i = blockIdx.x * 128 + threadIdx.x;
  if (i >= n) return;
  float4 own = points[i], force{};
  int cx = own.x, cy = own.y, cz = own.z;
  for (int z = max(cz - 1, 0); z < min(cz + 2, side); ++z)
    for (int y = max(cy - 1, 0); y < min(cy + 2, side); ++y)
      for (int x = max(cx - 1, 0); x < min(cx + 2, side); ++x) {
        int cell = (z * side + y) * side + x;
        for (int j = starts[cell]; j < starts[cell + 1]; ++j) {
          float4 other = points[j];
          float dx = own.x - other.x, dy = own.y - other.y, dz = own.z - other.z;
          float nearness = 1 - (dx * dx + dy * dy + dz * dz);
          if (nearness > 0) {
            float push = nearness * nearness;
            force.x += dx * push, force.y += dy * push, force.z += dz * push;
          }
        }
      }
  forces[i] = force;
}

extern "C" void run_first_hits(float* distances, Node* nodes, float4* spheres, float4* origins, float4* directions, int n) {
  first_hits<<<(n + 127) / 128, 128>>>(distances, nodes, spheres, origins, directions, n);
}
extern "C" void run_merge(int* merged, int* a, int* b, int na, int nb) {
  merge<<<(na + nb + 1023) / 1024, 256>>>(merged, a, b, na, nb);
}
extern "C" void run_repel(float4* forces, float4* points, int* starts, int side, int n) {
  repel<<<(n + 127) / 128, 128>>>(forces, points, starts, side, n);
}
