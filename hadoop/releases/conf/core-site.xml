<?xml version="1.0" encoding="UTF-8"?>
<!-- Every JVM of the cluster finds this on its class path. Maven fills in the value. -->
<configuration>
  <property>
    <name>hadoop.security.secret-manager.key-generator.algorithm</name>
    <value>${hmac}</value>
  </property>
</configuration>
