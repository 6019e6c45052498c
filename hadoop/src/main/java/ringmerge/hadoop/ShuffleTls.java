package ringmerge.hadoop;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.net.HttpURLConnection;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.PrivateKey;
import java.security.Signature;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.util.Arrays;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import javax.net.ssl.TrustManager;
import javax.net.ssl.TrustManagerFactory;
import javax.net.ssl.X509KeyManager;
import javax.net.ssl.X509TrustManager;
import javax.security.auth.x500.X500Principal;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.security.ssl.SSLFactory;
import org.apache.hadoop.security.ssl.SSLHostnameVerifier;

/**
 * Verifies servers and chooses client certificates for the engine's TLS handshakes, with the key
 * store, trust store and host name verifier that Hadoop's Fetcher would use. The JNI library calls
 * its methods by name, on the engine's threads.
 */
final class ShuffleTls {
  /** A client certificate, and its key. */
  static final class Identity {
    final int scheme;
    final byte[][] chain;
    private final PrivateKey key;

    private Identity(int scheme, X509Certificate[] certificates, PrivateKey key)
        throws GeneralSecurityException {
      this.scheme = scheme;
      this.key = key;
      chain = new byte[certificates.length][];
      for (int i = 0; i < chain.length; i++) {
        chain[i] = certificates[i].getEncoded();
      }
    }

    byte[] sign(byte[] message) throws GeneralSecurityException {
      Signature signature = SignatureScheme.of(scheme).newSignature();
      signature.initSign(key);
      signature.update(message);
      return signature.sign();
    }
  }

  private final SSLFactory factory;
  private final X509TrustManager trust;
  /** Null if there is no client certificate. */
  private final X509KeyManager keys;

  ShuffleTls(JobConf conf) throws DelegateException {
    factory = new SSLFactory(SSLFactory.Mode.CLIENT, conf);
    try {
      factory.init();
      TrustManager[] own = factory.getKeystoresFactory().getTrustManagers();
      trust = first(X509TrustManager.class, own == null ? trustOfJvm() : own);
      keys = first(X509KeyManager.class, factory.getKeystoresFactory().getKeyManagers());
    } catch (GeneralSecurityException | IOException e) {
      close();
      throw new DelegateException("cannot load the TLS key store or trust store: " + e);
    }
  }

  private static TrustManager[] trustOfJvm() throws GeneralSecurityException {
    TrustManagerFactory factory =
        TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
    factory.init((KeyStore) null);
    return factory.getTrustManagers();
  }

  /** Returns the first manager of a type, or null. SSLContext also uses only the first. */
  private static <T> T first(Class<T> type, Object[] managers) {
    return managers == null ? null
        : Stream.of(managers).filter(type::isInstance).map(type::cast).findFirst().orElse(null);
  }

  /** Applies the TLS settings to a connection of Java's HTTP client. */
  void configure(HttpURLConnection connection) throws IOException {
    factory.configure(connection);
  }

  int[] schemes() {
    return Stream.of(SignatureScheme.values())
        .filter(SignatureScheme::isAvailable).mapToInt(scheme -> scheme.code).toArray();
  }

  /**
   * Verifies the server's chain and host name. {@code isNamed} means that the engine has already
   * found the host among the certificate's subject alternative names.
   */
  void checkServer(String host, byte[][] encoded, boolean isNamed)
      throws GeneralSecurityException, IOException {
    X509Certificate[] chain = new X509Certificate[encoded.length];
    for (int i = 0; i < chain.length; i++) {
      chain[i] = parse(encoded[i]);
    }
    // "UNKNOWN" is Java's authType for a key that signs the handshake, as in all of our suites.
    trust.checkServerTrusted(chain, "UNKNOWN");
    if (!isNamed) {
      ((SSLHostnameVerifier) factory.getHostnameVerifier()).check(host, chain[0]);
    }
  }

  /** The parts are the server's certificate, the message, and its signature. */
  void checkSignature(int scheme, byte[][] parts) throws GeneralSecurityException {
    Signature signature = SignatureScheme.of(scheme).newSignature();
    signature.initVerify(parse(parts[0]));
    signature.update(parts[1]);
    if (!signature.verify(parts[2])) {
      throw new GeneralSecurityException("the server's signature does not match its certificate");
    }
  }

  /** Chooses a client certificate. Returns null if the key store has none that the server takes. */
  Identity identity(byte[][] issuers, int[] offered) throws GeneralSecurityException {
    X500Principal[] names =
        Arrays.stream(issuers).map(X500Principal::new).toArray(X500Principal[]::new);
    for (SignatureScheme scheme : SignatureScheme.values()) {
      if (keys != null && scheme.isAvailable()
          && IntStream.of(offered).anyMatch(code -> code == scheme.code)) {
        String alias = keys.chooseClientAlias(new String[] {scheme.keyType}, names, null);
        X509Certificate[] chain = alias == null ? null : keys.getCertificateChain(alias);
        if (chain != null && scheme.suits(chain[0].getPublicKey())) {
          return new Identity(scheme.code, chain, keys.getPrivateKey(alias));
        }
      }
    }
    return null;
  }

  private static X509Certificate parse(byte[] encoded) throws GeneralSecurityException {
    return (X509Certificate)
        CertificateFactory.getInstance("X.509").generateCertificate(
            new ByteArrayInputStream(encoded));
  }

  /** Ends the thread that reloads the stores. */
  void close() {
    factory.destroy();
  }
}
