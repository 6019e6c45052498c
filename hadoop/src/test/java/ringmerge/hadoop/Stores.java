package ringmerge.hadoop;

import java.io.IOException;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyPair;
import java.security.KeyPairGenerator;
import java.security.cert.X509Certificate;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.ssl.KeyStoreTestUtil;

/** Key stores for TLS. Their certificates are of version 1, with only a common name. */
final class Stores {
  private static final String PASSWORD = "changeit";

  private Stores() {}

  /** Gives {@code side}, the client or the server, a new key and has the other side trust it. */
  static void create(Configuration conf, Path dir, String side, String name, String keyType)
      throws IOException, GeneralSecurityException {
    KeyPairGenerator generator = KeyPairGenerator.getInstance(keyType);
    generator.initialize(keyType.equals("EC") ? 256 : 2048);
    KeyPair pair = generator.generateKeyPair();
    X509Certificate certificate = KeyStoreTestUtil.generateCertificate(
        "CN=" + name, pair, 1, keyType.equals("EC") ? "SHA256withECDSA" : "SHA256withRSA");
    String keys = dir.resolve(side + "-keys.jks").toString();
    String trust = dir.resolve(side + "-certificate.jks").toString();
    KeyStoreTestUtil.createKeyStore(keys, PASSWORD, side, pair.getPrivate(), certificate);
    KeyStoreTestUtil.createTrustStore(trust, PASSWORD, side, certificate);
    String other = side.equals("client") ? "server" : "client";
    Map.of("ssl." + side + ".keystore", keys, "ssl." + other + ".truststore", trust)
        .forEach((store, file) -> {
          conf.set(store + ".location", file);
          conf.set(store + ".password", PASSWORD);
        });
    conf.setBoolean("mapreduce.shuffle.ssl.enabled", true);
  }
}
