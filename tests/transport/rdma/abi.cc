// Compiles only if kvxfer's mirrors of the verbs ABI agree with the real header.
#include <infiniband/verbs.h>

#include <cstddef>

#include "rdma/verbs.h"

using namespace kvxfer::verbs;

#define AS(Ours, ours, theirs_type, theirs)                              \
  static_assert(offsetof(Ours, ours) == offsetof(theirs_type, theirs) && \
                sizeof(((Ours*)0)->ours) == sizeof(((theirs_type*)0)->theirs))
#define SAME(Ours, theirs_type, field) AS(Ours, field, theirs_type, field)
#define WHOLE(Ours, theirs_type) \
  static_assert(sizeof(Ours) == sizeof(theirs_type) && alignof(Ours) == alignof(theirs_type))

WHOLE(Sge, ibv_sge);
WHOLE(SendWr, ibv_send_wr);
WHOLE(RecvWr, ibv_recv_wr);
WHOLE(Wc, ibv_wc);
WHOLE(AhAttr, ibv_ah_attr);
WHOLE(QpAttr, ibv_qp_attr);

SAME(Sge, ibv_sge, addr);
SAME(Sge, ibv_sge, length);
SAME(Sge, ibv_sge, lkey);

SAME(SendWr, ibv_send_wr, wr_id);
SAME(SendWr, ibv_send_wr, next);
SAME(SendWr, ibv_send_wr, sg_list);
SAME(SendWr, ibv_send_wr, num_sge);
SAME(SendWr, ibv_send_wr, opcode);
SAME(SendWr, ibv_send_wr, send_flags);
SAME(SendWr, ibv_send_wr, imm_data);
AS(SendWr, remote_addr, ibv_send_wr, wr.rdma.remote_addr);
AS(SendWr, rkey, ibv_send_wr, wr.rdma.rkey);

SAME(RecvWr, ibv_recv_wr, next);
SAME(RecvWr, ibv_recv_wr, num_sge);

SAME(Wc, ibv_wc, wr_id);
SAME(Wc, ibv_wc, status);
SAME(Wc, ibv_wc, opcode);
SAME(Wc, ibv_wc, imm_data);

AS(AhAttr, dgid, ibv_ah_attr, grh.dgid);
AS(AhAttr, sgid_index, ibv_ah_attr, grh.sgid_index);
AS(AhAttr, hop_limit, ibv_ah_attr, grh.hop_limit);
AS(AhAttr, traffic_class, ibv_ah_attr, grh.traffic_class);
SAME(AhAttr, ibv_ah_attr, dlid);
SAME(AhAttr, ibv_ah_attr, sl);
SAME(AhAttr, ibv_ah_attr, is_global);
SAME(AhAttr, ibv_ah_attr, port_num);

SAME(QpAttr, ibv_qp_attr, qp_state);
SAME(QpAttr, ibv_qp_attr, path_mtu);
SAME(QpAttr, ibv_qp_attr, rq_psn);
SAME(QpAttr, ibv_qp_attr, sq_psn);
SAME(QpAttr, ibv_qp_attr, dest_qp_num);
SAME(QpAttr, ibv_qp_attr, qp_access_flags);
SAME(QpAttr, ibv_qp_attr, ah_attr);
SAME(QpAttr, ibv_qp_attr, pkey_index);
SAME(QpAttr, ibv_qp_attr, max_rd_atomic);
SAME(QpAttr, ibv_qp_attr, max_dest_rd_atomic);
SAME(QpAttr, ibv_qp_attr, min_rnr_timer);
SAME(QpAttr, ibv_qp_attr, port_num);
SAME(QpAttr, ibv_qp_attr, timeout);
SAME(QpAttr, ibv_qp_attr, retry_cnt);
SAME(QpAttr, ibv_qp_attr, rnr_retry);

AS(Context, poll_cq, ibv_context, ops.poll_cq);
AS(Context, req_notify_cq, ibv_context, ops.req_notify_cq);
AS(Context, post_send, ibv_context, ops.post_send);
AS(Context, post_recv, ibv_context, ops.post_recv);

SAME(CompChannel, ibv_comp_channel, fd);

SAME(Cq, ibv_cq, channel);

SAME(Qp, ibv_qp, context);
SAME(Qp, ibv_qp, send_cq);
SAME(Qp, ibv_qp, qp_num);

static_assert(+kWrite == +IBV_WR_RDMA_WRITE && +kWriteWithImm == +IBV_WR_RDMA_WRITE_WITH_IMM);
static_assert(+kSend == +IBV_WR_SEND && kSignaled == IBV_SEND_SIGNALED && kReceived == IBV_WC_RECV);
static_assert(+kInit == +IBV_QPS_INIT && +kReadyToReceive == +IBV_QPS_RTR && +kReadyToSend == +IBV_QPS_RTS);
static_assert(kRemoteWrite == IBV_ACCESS_REMOTE_WRITE && IBV_MTU_256 == 1 && IBV_MTU_4096 == 5);
static_assert(kInitMask == (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
static_assert(kReadyToReceiveMask == (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                      IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
static_assert(kReadyToSendMask == (IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                   IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));

// What kvxfer/transport/rdma/nic.py takes for granted.
static_assert(IBV_ACCESS_LOCAL_WRITE == 1 && IBV_ACCESS_RELAXED_ORDERING == 1 << 20 && IBV_QPT_RC == 2);
