// The parts of libibverbs' stable ABI that we use, so that the extension builds without its
// headers. tests/transport/rdma/abi.cc checks them against the real ones.
#pragma once

#include <cstdint>

#include "strided_copy.h"

namespace kvxfer::verbs {

enum Opcode : int { kWrite = 0, kWriteWithImm = 1, kSend = 2 };
enum State : int { kInit = 1, kReadyToReceive = 2, kReadyToSend = 3 };
constexpr u32 kSignaled = 2;
constexpr int kReceived = 1 << 7;  // set in the opcode of a receive's completion
constexpr u32 kRemoteWrite = 2;
// The attributes that each transition of an RC queue pair needs.
constexpr int kInitMask = 0x39, kReadyToReceiveMask = 0x129181, kReadyToSendMask = 0x12E01;

struct Sge {
  u64 addr;
  u32 length, lkey;
};

struct SendWr {
  u64 wr_id;
  SendWr* next;
  Sge* sg_list;
  int num_sge;
  Opcode opcode;
  u32 send_flags, imm_data;
  u64 remote_addr;
  u32 rkey;
  char unused[76];
};

struct RecvWr {
  u64 wr_id;
  RecvWr* next;
  Sge* sg_list;
  int num_sge;
};

struct Wc {
  u64 wr_id;
  int status, opcode;
  u32 vendor_err, byte_len, imm_data;
  char unused[20];
};

struct AhAttr {
  alignas(8) uint8_t dgid[16];
  u32 flow_label;
  uint8_t sgid_index, hop_limit, traffic_class;
  alignas(8) uint16_t dlid;
  uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

struct QpAttr {
  State qp_state;
  int cur_qp_state, path_mtu, path_mig_state;
  u32 qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags, cap[5];
  AhAttr ah_attr, alt_ah_attr;
  uint16_t pkey_index, alt_pkey_index;
  uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer;
  uint8_t port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
  u32 rate_limit;
};

// The library allocates the rest, so only their beginnings are here.
struct Cq;
struct Qp;

struct Context {
  void* device;
  void* unused[11];
  int (*poll_cq)(Cq*, int, Wc*);
  int (*req_notify_cq)(Cq*, int);
  void* also_unused[12];
  int (*post_send)(Qp*, SendWr*, SendWr**);
  int (*post_recv)(Qp*, RecvWr*, RecvWr**);
};

struct CompChannel {
  Context* context;
  int fd;
};

struct Cq {
  Context* context;
  CompChannel* channel;
};

struct Qp {
  Context* context;
  void* qp_context;
  void* pd;
  Cq* send_cq;
  Cq* recv_cq;
  void* srq;
  u32 handle, qp_num;
};

// The calls that do not go through a context.
struct Library {
  int (*get_cq_event)(CompChannel*, Cq**, void**);
  void (*ack_cq_events)(Cq*, unsigned);
  int (*modify_qp)(Qp*, QpAttr*, int);
  const char* (*wc_status_str)(int);
};

}  // namespace kvxfer::verbs
