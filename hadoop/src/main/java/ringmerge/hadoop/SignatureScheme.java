package ringmerge.hadoop;

import java.security.GeneralSecurityException;
import java.security.PublicKey;
import java.security.Signature;
import java.security.interfaces.ECKey;
import java.security.spec.MGF1ParameterSpec;
import java.security.spec.PSSParameterSpec;

/** TLS signature schemes (RFC 8446, 4.2.3) and their Java names, in order of preference. */
enum SignatureScheme {
  ED25519(0x0807, "EdDSA", "Ed25519", 0),
  ECDSA_256(0x0403, "EC", "SHA256withECDSA", 256),
  ECDSA_384(0x0503, "EC", "SHA384withECDSA", 384),
  ECDSA_521(0x0603, "EC", "SHA512withECDSA", 521),
  RSA_PSS_256(0x0804, "RSA", "RSASSA-PSS", 256),
  RSA_PSS_384(0x0805, "RSA", "RSASSA-PSS", 384),
  RSA_PSS_512(0x0806, "RSA", "RSASSA-PSS", 512),
  RSA_256(0x0401, "RSA", "SHA256withRSA", 256),
  RSA_384(0x0501, "RSA", "SHA384withRSA", 384),
  RSA_512(0x0601, "RSA", "SHA512withRSA", 512);

  final int code;
  final String keyType;
  private final String algorithm;
  /** The size of the curve for ECDSA, or of the hash for RSA. */
  private final int bits;

  SignatureScheme(int code, String keyType, String algorithm, int bits) {
    this.code = code;
    this.keyType = keyType;
    this.algorithm = algorithm;
    this.bits = bits;
  }

  static SignatureScheme of(int code) throws GeneralSecurityException {
    for (SignatureScheme scheme : values()) {
      if (scheme.code == code) {
        return scheme;
      }
    }
    throw new GeneralSecurityException("the signature scheme " + code + " was not offered");
  }

  Signature newSignature() throws GeneralSecurityException {
    Signature signature = Signature.getInstance(algorithm);
    if (algorithm.equals("RSASSA-PSS")) {
      String hash = "SHA-" + bits;
      signature.setParameter(
          new PSSParameterSpec(hash, "MGF1", new MGF1ParameterSpec(hash), bits / 8, 1));
    }
    return signature;
  }

  boolean isAvailable() {
    try {
      return newSignature() != null;
    } catch (GeneralSecurityException e) {
      return false;
    }
  }

  /** Whether the key's curve, if any, fits. In TLS 1.3 each ECDSA scheme is for one curve. */
  boolean suits(PublicKey key) {
    return !(key instanceof ECKey)
        || ((ECKey) key).getParams().getCurve().getField().getFieldSize() == bits;
  }
}
