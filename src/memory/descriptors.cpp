#include "memory/descriptors.hpp"

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>
#include <system_error>

#include "fanfold/errors.hpp"
#include "memory/host.hpp"

namespace fanfold::cpu {
namespace {

using Clock = std::chrono::steady_clock;

struct Endpoint {
  sockaddr_un address;
  socklen_t length;
  Secret secret;
  Host host;
};

/// A datagram that carries one descriptor.
struct DescriptorMessage {
  struct {
    Secret secret;
    int place;
  } label{};
  iovec data{&label, sizeof(label)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred)) + CMSG_SPACE(sizeof(int))> control{};
  msghdr message{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

File open_endpoint(Endpoint& endpoint) {
  File file(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const int fd = file.descriptor();
  const int on = 1;
  auto* address = reinterpret_cast<sockaddr*>(&endpoint.address);
  endpoint.address.sun_family = AF_UNIX;
  endpoint.length = sizeof(endpoint.address);
  // Binding to no name has the kernel choose one, which goes with the socket.
  check_system(file.is_open() && bind(fd, address, sizeof(sa_family_t)) == 0 &&
                   getsockname(fd, address, &endpoint.length) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) == 0,
               "open a Unix socket");
  endpoint.secret = make_secret();
  endpoint.host = this_host();
  return file;
}

/// Runs a blocking call on the socket until it succeeds. `option` is the timeout that it obeys.
template <class Call>
void by_deadline(const File& socket, int option, Clock::time_point deadline, const char* action,
                 Call call) {
  do {
    const auto left = std::chrono::ceil<std::chrono::microseconds>(deadline - Clock::now()).count();
    const timeval patience{.tv_sec = left / 1'000'000, .tv_usec = left % 1'000'000};
    errno = ETIMEDOUT;
    check_system(left > 0 && setsockopt(socket.descriptor(), SOL_SOCKET, option, &patience,
                                        sizeof(patience)) == 0,
                 action);
    if (call() >= 0) return;
  } while (errno == EINTR || errno == EAGAIN);
  check_system(false, action);
}

void send_file(const File& socket, Endpoint to, int place, const File& file,
               Clock::time_point deadline) {
  DescriptorMessage datagram;
  datagram.label = {to.secret, place};
  datagram.message.msg_name = &to.address;
  datagram.message.msg_namelen = to.length;
  cmsghdr* rights = CMSG_FIRSTHDR(&datagram.message);
  datagram.message.msg_controllen = CMSG_SPACE(sizeof(int));
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int descriptor = file.descriptor();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  by_deadline(socket, SO_SNDTIMEO, deadline, "reach a rank of the same domain",
              [&] { return sendmsg(socket.descriptor(), &datagram.message, 0); });
}

struct Enclosures {
  uid_t user = -1;
  /// The kernel has already opened them in this process, whoever sent them.
  std::vector<File> files;
};

Enclosures enclosures_of(msghdr& message) {
  Enclosures found;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr;
       part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_type == SCM_CREDENTIALS) {
      ucred sender{};
      std::memcpy(&sender, CMSG_DATA(part), sizeof(sender));
      found.user = sender.uid;
    } else if (part->cmsg_type == SCM_RIGHTS) {
      for (std::size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int descriptor = -1;
        std::memcpy(&descriptor, CMSG_DATA(part) + at, sizeof(int));
        found.files.emplace_back(descriptor);
      }
    }
  }
  return found;
}

void receive_file(const File& socket, const Secret& secret, std::vector<File>& files,
                  Clock::time_point deadline) {
  while (true) {
    DescriptorMessage datagram;
    by_deadline(socket, SO_RCVTIMEO, deadline, "hear from a rank of the same domain",
                [&] { return recvmsg(socket.descriptor(), &datagram.message, MSG_CMSG_CLOEXEC); });
    Enclosures enclosed = enclosures_of(datagram.message);
    if (datagram.label.secret != secret) continue;
    if (enclosed.user != getuid()) {
      throw Error("a rank of the same domain runs as user " + std::to_string(enclosed.user) +
                  ", and this one as user " + std::to_string(getuid()));
    }
    errno = EMFILE;
    check_system(!enclosed.files.empty(), "take a file from a rank of the same domain");
    files.at(datagram.label.place) = std::move(enclosed.files.front());
    return;
  }
}

}  // namespace

void check_system(bool succeeded, const char* action) {
  if (succeeded) return;
  throw Error(std::string("cannot ") + action + ": " + std::generic_category().message(errno));
}

Secret make_secret() {
  Secret secret{};
  check_system(getentropy(&secret, sizeof(secret)) == 0, "draw random bytes");
  return secret;
}

std::vector<File> pass_around(const Bootstrap& bootstrap, const Topology& topology,
                              const File& mine, Clock::duration patience) {
  Endpoint own{};
  File socket;
  bootstrap.attempt([&] { socket = open_endpoint(own); });
  const std::vector<Endpoint> all = bootstrap.gather(own);
  const auto domain = std::span(all).subspan(topology.first_in_domain(), topology.domain_size);
  std::vector<File> files(topology.domain_size);
  bootstrap.attempt([&] {
    if (!mine.is_open()) return;
    // On this host, the name of another host's socket may be anyone's.
    if (std::ranges::count(domain, own.host, &Endpoint::host) != topology.domain_size) {
      throw Error("the ranks of a domain must be on one host and in one network namespace");
    }
    const auto deadline = Clock::now() + patience;
    // Each rank takes one for each that it sends, so that no socket's short queue fills up.
    for (int step = 1; step < topology.domain_size; ++step) {
      const int place = (topology.place() + step) % topology.domain_size;
      send_file(socket, domain[place], topology.place(), mine, deadline);
      receive_file(socket, own.secret, files, deadline);
    }
  });
  return files;
}

}  // namespace fanfold::cpu
