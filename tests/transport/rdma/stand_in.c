// Preloaded over Soft-RoCE, this plays devices and kernels that are not here. It changes nothing
// until a test sets one of its variables, or calls `stand_in_disown`.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

char stand_in_refused[64];    // the device that does not open, as in a pod that was not given it
int stand_in_destroy_errno;   // with which destroying a queue pair fails
int stand_in_needs_no_grh;    // as most InfiniBand ports
int stand_in_no_copy_on_fork; // as before Linux 5.12
long stand_in_posted_bytes;   // counts those of all writes, whether they arrive or not

enum { kDescriptors = 4096 };
static struct {
  char device[64];
  bool disowned;
} contexts[kDescriptors];
static int (*real_query_port)(struct ibv_context*, uint8_t, struct ibv_port_attr*, size_t);
static int (*real_post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);

static void* real(const char* name) {
  return dlvsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), name, "IBVERBS_1.1");
}

// The kernel answers EIO to the contexts that were open when a device began to be removed.
void stand_in_disown(const char* device) {
  for (int fd = 0; fd < kDescriptors; ++fd) contexts[fd].disowned |= !strcmp(contexts[fd].device, device);
}

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (fd >= 0 && fd < kDescriptors && contexts[fd].disowned) return errno = EIO, -1;
  return syscall(SYS_ioctl, fd, request, argument);
}

static int query_port(struct ibv_context* context, uint8_t port, struct ibv_port_attr* attributes,
                      size_t size) {
  const int error = real_query_port(context, port, attributes, size);
  if (stand_in_needs_no_grh) attributes->flags &= ~IBV_QPF_GRH_REQUIRED;
  return error;
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* first, struct ibv_send_wr** bad) {
  for (const struct ibv_send_wr* request = first; request; request = request->next) {
    for (int i = 0; i < request->num_sge; ++i)
      __atomic_fetch_add(&stand_in_posted_bytes, request->sg_list[i].length, __ATOMIC_RELAXED);
  }
  return real_post_send(qp, first, bad);
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  if (!strcmp(device->name, stand_in_refused)) return errno = EPERM, NULL;
  struct ibv_context* context = ((typeof(&ibv_open_device))real("ibv_open_device"))(device);
  if (!context) return NULL;
  strcpy(contexts[context->cmd_fd].device, device->name);
  real_query_port = verbs_get_ctx(context)->query_port;
  verbs_get_ctx(context)->query_port = query_port;
  real_post_send = context->ops.post_send, context->ops.post_send = post_send;
  return context;
}

int ibv_close_device(struct ibv_context* context) {
  memset(&contexts[context->cmd_fd], 0, sizeof *contexts);
  return ((typeof(&ibv_close_device))real("ibv_close_device"))(context);
}

int ibv_destroy_qp(struct ibv_qp* qp) {
  if (stand_in_destroy_errno) return stand_in_destroy_errno;
  return ((typeof(&ibv_destroy_qp))real("ibv_destroy_qp"))(qp);
}

// libibverbs asks the kernel by netlink, and reads the answer with this call of libnl's.
uint8_t nla_get_u8(const struct nlattr* attribute) {
  if (stand_in_no_copy_on_fork && attribute->nla_type == RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK) return 0;
  return *((const uint8_t*)attribute + NLA_HDRLEN);
}
