#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <sys/stat.h>

#include <array>

#include "afdlink/base/fd.h"
#include "afdlink/proto/cipher.h"

namespace afdlink {
namespace {

constexpr size_t kMinSecretBytes = 32;
constexpr size_t kMaxSecretBytes = 4096;
constexpr std::string_view kIdentity = "afdlink";
constexpr const char* kSuite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kSuiteId{0x13, 0x01};

using Key = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

Key read_key(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  std::string text(kMaxSecretBytes + 1, '\0');
  const ssize_t bytes = file && ::fstat(file.get(), &status) == 0 ? ::read(file.get(), text.data(), text.size()) : -1;
  if (bytes < 0)
    throw InvalidArgument("cannot read the secret file {}: {}; make one with {}", path, errno_text(), kMakeSecret);
  if ((status.st_mode & S_IRWXO) != 0)
    throw InvalidArgument("any user can get at the secret file; run chmod o= {}", path);
  // Copying the secret from node to node may add or lose a newline.
  const size_t length = std::string_view(text.data(), bytes).find_last_not_of(" \t\r\n") + 1;
  if (length < kMinSecretBytes || static_cast<size_t>(bytes) > kMaxSecretBytes) {
    throw InvalidArgument("the secret in {} must have {} to {} bytes; make one with {}", path, kMinSecretBytes,
                          kMaxSecretBytes, kMakeSecret);
  }
  Key key;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), length, key.data());
  OPENSSL_cleanse(text.data(), text.size());
  return key;
}

struct Context {
  Key key;
  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> ssl{SSL_CTX_new(TLS_method()), SSL_CTX_free};
};

// To OpenSSL a pre-shared key is a session to resume.
int supply_key(SSL* ssl, SSL_SESSION** session) {
  const Key& key = static_cast<const Context*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)))->key;
  std::unique_ptr<SSL_SESSION, decltype(&SSL_SESSION_free)> made(SSL_SESSION_new(), SSL_SESSION_free);
  const bool filled = made && SSL_SESSION_set1_master_key(made.get(), key.data(), key.size()) == 1 &&
                      SSL_SESSION_set_cipher(made.get(), SSL_CIPHER_find(ssl, kSuiteId.data())) == 1 &&
                      SSL_SESSION_set_protocol_version(made.get(), TLS1_3_VERSION) == 1;
  *session = filled ? made.release() : nullptr;
  return filled ? 1 : 0;
}

class Tls final : public Cipher {
 public:
  Tls(std::shared_ptr<const Context> context, bool dialled) : context_(std::move(context)) {
    if (ssl_ == nullptr) throw Unavailable("cannot start a TLS connection");
    SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    if (dialled)
      SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);  // No certificate is trusted: only the key will do.
    dialled ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
    check(SSL_do_handshake(ssl_.get()));
  }

  bool established() const override { return established_; }

  void encrypt(std::string_view plain) override {
    held_ += plain;
    // Memory takes it all, and a connection that has failed says so when it is read.
    if (!established_ || held_.empty()) return;
    SSL_write(ssl_.get(), held_.data(), static_cast<int>(held_.size()));
    held_.clear();
  }

  void decrypt(std::string_view wire, std::string& plain) override {
    ERR_clear_error();
    BIO_write(SSL_get_rbio(ssl_.get()), wire.data(), static_cast<int>(wire.size()));
    if (!established_) {
      if (!check(SSL_do_handshake(ssl_.get()))) return;
      if (SSL_session_reused(ssl_.get()) != 1) throw Unavailable("the peer did not use the secret");
      established_ = true;
      encrypt({});
    }
    std::array<char, 4096> bytes;
    for (int count = 0; check(count = SSL_read(ssl_.get(), bytes.data(), bytes.size()));)
      plain.append(bytes.data(), count);
  }

  std::string take_output() override {
    BIO* output = SSL_get_wbio(ssl_.get());
    std::string bytes(BIO_ctrl_pending(output), '\0');
    if (!bytes.empty()) BIO_read(output, bytes.data(), static_cast<int>(bytes.size()));
    return bytes;
  }

 private:
  // Returns false if the call needs more input.
  bool check(int result) const {
    if (result > 0 || SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ) return result > 0;
    const char* reason = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    throw Unavailable("{} (TLS: {})",
                      established_ ? "the connection is corrupt" : "the two ends do not have the same secret",
                      reason == nullptr ? "closed" : reason);
  }

  const std::shared_ptr<const Context> context_;
  const std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{SSL_new(context_->ssl.get()), SSL_free};
  bool established_ = false;
  std::string held_;
};

}  // namespace

Ciphers tls_with_secret(const std::string& secret_file) {
  if (secret_file.empty()) return {};
  const auto context = std::make_shared<Context>(Context{read_key(secret_file)});
  SSL_CTX* ssl = context->ssl.get();
  if (ssl == nullptr || SSL_CTX_set_min_proto_version(ssl, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(ssl, kSuite) != 1) {
    throw Unavailable("this machine's OpenSSL does not allow TLS 1.3 with {}", kSuite);
  }
  SSL_CTX_set_app_data(ssl, context.get());
  SSL_CTX_set_num_tickets(ssl, 0);
  SSL_CTX_set_psk_use_session_callback(
      ssl, [](SSL* own, const EVP_MD*, const unsigned char** identity, size_t* length, SSL_SESSION** session) {
        *identity = reinterpret_cast<const unsigned char*>(kIdentity.data());
        *length = kIdentity.size();
        return supply_key(own, session);
      });
  SSL_CTX_set_psk_find_session_callback(
      ssl, [](SSL* own, const unsigned char*, size_t, SSL_SESSION** session) { return supply_key(own, session); });
  return [context](bool dialled) { return std::make_unique<Tls>(context, dialled); };
}

}  // namespace afdlink
