#include "control/zmq_socket.h"

#include <dlfcn.h>

#include <cerrno>
#include <stdexcept>

namespace kvxfer {

struct ZmqLibrary {
  int (*msg_init)(void*);
  int (*msg_close)(void*);
  int (*msg_recv)(void*, void*, int);
  void* (*msg_data)(void*);
  size_t (*msg_size)(const void*);
  int (*msg_more)(const void*);
  const char* (*msg_gets)(const void*, const char*);
  int (*send)(void*, const void*, size_t, int);
  int (*getsockopt)(void*, int, void*, size_t*);
};

namespace {

constexpr int kDontWait = 1, kSendMore = 2, kFd = 14, kEvents = 15, kPollIn = 1;

template <typename Call>
bool succeeds(Call&& call) {
  while (call() < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

ZmqLibrary load(const std::string& extension) {
  // A lookup in a module goes on in the libraries that it needs.
  void* const module = dlopen(extension.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const auto find = [&](auto& function, const char* name) {
    void* const found = module ? dlsym(module, name) : nullptr;
    if (!found) throw std::runtime_error(extension + " does not export or link " + name);
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(found);
  };
  ZmqLibrary zmq;
  find(zmq.msg_init, "zmq_msg_init"), find(zmq.msg_close, "zmq_msg_close");
  find(zmq.msg_recv, "zmq_msg_recv"), find(zmq.msg_data, "zmq_msg_data");
  find(zmq.msg_size, "zmq_msg_size"), find(zmq.msg_more, "zmq_msg_more");
  find(zmq.msg_gets, "zmq_msg_gets"), find(zmq.send, "zmq_send");
  find(zmq.getsockopt, "zmq_getsockopt");
  return zmq;
}

}  // namespace

const ZmqLibrary& zmq_library(const std::string& extension) {
  static const ZmqLibrary library = load(extension);
  return library;
}

ZmqFrame::ZmqFrame(const ZmqLibrary& zmq) : zmq_(zmq) { zmq_.msg_init(message_); }

ZmqFrame::~ZmqFrame() { zmq_.msg_close(message_); }

std::string_view ZmqFrame::data() {
  return {static_cast<const char*>(zmq_.msg_data(message_)), zmq_.msg_size(message_)};
}

std::string ZmqFrame::property(const char* name) {
  const char* const value = zmq_.msg_gets(message_, name);
  return value ? value : "";
}

ZmqSocket::ZmqSocket(const ZmqLibrary& zmq, u64 socket, bool routes)
    : zmq_(zmq), socket_(reinterpret_cast<void*>(socket)), routes_(routes) {}

int ZmqSocket::option(int which) const {
  int value = 0;
  size_t size = sizeof value;
  succeeds([&] { return zmq_.getsockopt(socket_, which, &value, &size); });
  return value;
}

int ZmqSocket::fd() const { return option(kFd); }

bool ZmqSocket::readable() const { return option(kEvents) & kPollIn; }

bool ZmqSocket::receive(ZmqFrame& frame) {
  return succeeds([&] { return zmq_.msg_recv(frame.message_, socket_, kDontWait); });
}

bool ZmqSocket::receive(std::string& name, ZmqFrame& frame) {
  if (!receive(frame)) return false;
  if (routes_) name = frame.data(), receive(frame);
  if (!zmq_.msg_more(frame.message_)) return true;
  for (ZmqFrame rest(zmq_); receive(rest) && zmq_.msg_more(rest.message_);) continue;
  return true;
}

bool ZmqSocket::send(std::string_view name, std::string_view data) {
  const auto send = [&](std::string_view frame, int flags) {
    return succeeds([&] { return zmq_.send(socket_, frame.data(), frame.size(), flags); });
  };
  return (!routes_ || send(name, kDontWait | kSendMore)) && send(data, kDontWait);
}

}  // namespace kvxfer
