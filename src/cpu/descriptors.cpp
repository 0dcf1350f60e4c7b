#include "cpu/descriptors.hpp"

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <string>
#include <system_error>

#include "fanfold/errors.hpp"

namespace fanfold::cpu {
namespace {

/// Anyone may write to a socket that has no path, so a sender shows the secret that it was told.
using Secret = std::array<std::uint64_t, 2>;

struct Door {
  sockaddr_un address;
  socklen_t length;
  Secret secret;
};

/// A datagram that carries one descriptor.
struct Parcel {
  struct {
    Secret secret;
    int place;
  } label{};
  iovec data{&label, sizeof(label)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

/// Repeats a call that a signal has interrupted.
template <class Call>
bool succeeds(Call call) {
  while (call() < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

File open_door(Door& door) {
  // All ranks have just left an all-gather, so this much means that one has died.
  constexpr timeval kPatience{.tv_sec = 30, .tv_usec = 0};
  File file(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const int fd = file.descriptor();
  auto* address = reinterpret_cast<sockaddr*>(&door.address);
  door.address.sun_family = AF_UNIX;
  door.length = sizeof(door.address);
  // Binding to no name has the kernel choose one, which goes with the socket.
  check_system(file.is_open() && bind(fd, address, sizeof(sa_family_t)) == 0 &&
                   getsockname(fd, address, &door.length) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof(kPatience)) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof(kPatience)) == 0 &&
                   getentropy(&door.secret, sizeof(Secret)) == 0,
               "open a Unix socket");
  return file;
}

void send_file(const File& socket, Door door, int place, const File& file) {
  Parcel parcel;
  parcel.label = {door.secret, place};
  parcel.message.msg_name = &door.address;
  parcel.message.msg_namelen = door.length;
  cmsghdr* rights = CMSG_FIRSTHDR(&parcel.message);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int descriptor = file.descriptor();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  check_system(succeeds([&] { return sendmsg(socket.descriptor(), &parcel.message, 0); }),
               "reach a rank of the same domain, which must be on this host and in its network "
               "namespace");
}

void receive_file(const File& socket, const Secret& secret, std::vector<File>& files) {
  while (true) {
    Parcel parcel;
    check_system(
        succeeds([&] { return recvmsg(socket.descriptor(), &parcel.message, MSG_CMSG_CLOEXEC); }),
        "hear from a rank of the same domain");
    int descriptor = -1;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.message)) {
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
    }
    File file(descriptor);
    if (parcel.label.secret != secret) continue;
    errno = EMFILE;
    check_system(file.is_open(), "take a file from a rank of the same domain");
    files.at(parcel.label.place) = std::move(file);
    return;
  }
}

}  // namespace

void check_system(bool succeeded, const char* action) {
  if (succeeded) return;
  throw Error(std::string("cannot ") + action + ": " + std::generic_category().message(errno));
}

std::vector<File> pass_around(const Bootstrap& bootstrap, const Topology& topology,
                              const File& mine) {
  Door door{};
  File socket;
  bootstrap.attempt([&] { socket = open_door(door); });
  const std::vector<Door> doors = bootstrap.gather(door);
  std::vector<File> files(topology.domain_size);
  // Each rank takes one for each that it sends, so that no socket's short queue fills up.
  bootstrap.attempt([&] {
    for (int step = 1; step < topology.domain_size && mine.is_open(); ++step) {
      const int place = (topology.place() + step) % topology.domain_size;
      send_file(socket, doors[topology.first_in_domain() + place], topology.place(), mine);
      receive_file(socket, door.secret, files);
    }
  });
  return files;
}

}  // namespace fanfold::cpu
